import math
from fractions import Fraction

import torch
from hypothesis import given
from hypothesis import strategies as st

from torch_utils.fixed_point import FixedPoint, add_steps_


def summed(terms, format):
    total, representable = torch.zeros((), dtype=torch.int64), True
    for term in terms:
        steps, fits = format.encode_(torch.tensor(term))
        add_steps_(total, steps)
        representable &= bool(fits)
    return float(format.decode(total, torch.empty((), dtype=torch.float64))), representable


@given(st.lists(st.floats(-1000, 1000, width=32), min_size=1, max_size=8), st.randoms(use_true_random=False))
def test_a_sum_is_the_same_in_any_order_and_within_a_step_for_each_term_of_the_exact_one(terms, random):
    format = FixedPoint(40, 8)
    total, representable = summed(terms, format)
    assert representable and summed(random.sample(terms, len(terms)), format)[0] == total
    assert abs(Fraction(total) - sum(map(Fraction, terms))) < len(terms) * Fraction(1, 2**40)


def test_what_is_not_finite_or_is_too_large_is_reported_and_never_wraps_around():
    format = FixedPoint(43, 7)
    assert summed([1.0, math.nan], format) == (1, False)
    for huge in (math.inf, 1e30, 8e4):
        for sign in (1, -1):
            total, representable = summed([sign * huge] * 7, format)
            assert not representable and math.isclose(total, sign * 2**19, rel_tol=1e-6)
    _, each = format.encode_(torch.tensor([1, math.nan, -math.inf, -7e4]), each=True)
    assert each.tolist() == [True, False, False, True]
