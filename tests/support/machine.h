// The cards of a pretend machine, from STANDIN_CARDS: one line each, in PCI order.
#pragma once
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <string>
#include <vector>

struct Card {
    char name[64], uuid[48], state[16];  // state: ok, lost, bare (no optional fields), mig, forbidden, starting or leaving
    int memory_mib, used_mib, load, major, minor, fastest_first;
};

static const char* setting(const char* name, const char* otherwise) { return getenv(name) ? getenv(name) : otherwise; }

static std::vector<Card> read_cards() {
    std::vector<Card> cards;
    std::istringstream lines(setting("STANDIN_CARDS", ""));
    for (std::string line; getline(lines, line);) {
        Card c;
        if (sscanf(line.c_str(), "%63[^|]|%47s %15s %d %d %d %d %d %d", c.name, c.uuid, c.state, &c.memory_mib, &c.used_mib,
                   &c.load, &c.major, &c.minor, &c.fastest_first) != 9)
            abort();
        cards.push_back(c);
    }
    return cards;
}
