"""Which cards a growing run is offered, and requests to give one up."""

import os
import threading
import time

import pytest

from dnnlib.errors import InputError, NoCardError
from gpu_planner import claim_cards
from gpu_planner.cards.discovery import discover
from gpu_planner.claims import elastic
from gpu_planner.claims.claims import Claim, queue_of
from gpu_planner.claims.elastic import cards_asked_for, release
from gpu_planner.plans.request import Request
from tests.support.commands import assert_refused, eventually, python

RIG = "4xp100"


@pytest.fixture
def inventory():
    return discover(RIG, {})


@pytest.fixture
def run(inventory):
    """A run that holds cards 0 and 1, and answers requests."""
    with Claim() as claim:
        claim.releases = True
        assert claim.take(inventory, inventory.cards[:2], share=False)
        yield claim


@pytest.fixture
def offered(inventory, run, monkeypatch):
    monkeypatch.setattr(elastic, "_READING_INTERVAL_SECONDS", 0)
    watch = elastic.FreeCardMonitor(lambda: inventory, Request(), run)

    def after_a_while(own=2):
        found = []
        for _ in range(40):
            found = watch.free(inventory.cards[:own]) or found
            time.sleep(0.002)
        return [card.index for card in found]

    yield after_a_while
    watch.close()


def test_claimed_cards_are_not_offered_and_waiting_jobs_come_first(inventory, run, offered):
    with claim_cards("2,", rig=RIG):
        assert offered() == [3]

    def wait():
        with pytest.raises(NoCardError), claim_cards([0, 3], wait=1, rig=RIG):
            pass

    grown = [*inventory.cards[:2], inventory.cards[3]]
    waiter = threading.Thread(target=wait)
    waiter.start()
    assert eventually(lambda: queue_of(inventory))
    assert offered() == [2] and not run.take(inventory, grown, share=False)
    waiter.join()
    assert offered() == [2, 3] and run.take(inventory, grown, share=False)


@pytest.mark.parametrize("until", ["claimed", "an hour has passed"])
def test_a_released_card_is_left_alone_until(inventory, run, offered, monkeypatch, until):
    asker = threading.Thread(target=release, args=(inventory, inventory.cards[1]))
    asker.start()
    assert eventually(lambda: cards_asked_for(inventory)) == {inventory.cards[1].uuid} and asker.is_alive()
    run.keep_only({inventory.cards[0]: 0})
    asker.join()
    assert not cards_asked_for(inventory) and offered(own=1) == [2, 3]
    if until == "claimed":
        with claim_cards("1,", rig=RIG):
            offered(own=1)
    else:
        monkeypatch.setattr(elastic, "_RESERVED_SECONDS", 0)
    assert offered(own=1) == [1, 2, 3]


def test_a_release_that_cannot_be_made_says_why(inventory, run, monkeypatch):
    assert python("-m", "gpu_planner", "release", "3", "--rig", RIG).stdout.startswith("No run holds card 3")
    assert_refused(python("-m", "gpu_planner", "release", "9", "--rig", RIG), "there is no card 9")
    with claim_cards("2,3", rig=RIG), pytest.raises(InputError, match="Only a training run"):
        release(inventory, inventory.cards[2])
    with monkeypatch.context() as other_user, pytest.raises(InputError, match="Only that user, or root"):
        other_user.setattr(elastic, "user_name", lambda: "someone else")
        other_user.setattr(os, "getuid", lambda: 12345)
        release(inventory, inventory.cards[0])
    run.keep_only({inventory.cards[0]: 0})
    with pytest.raises(InputError, match="has no other card"):
        release(inventory, inventory.cards[0])
