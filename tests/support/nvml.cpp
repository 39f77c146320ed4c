// A stand-in for libnvidia-ml.so.1. It numbers by PCI bus, and ignores CUDA_VISIBLE_DEVICES.
#include <ctime>
#include <iterator>

#include "machine.h"

enum { OK, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, LOST = 15 };
static std::vector<Card> cards;

static bool is(const Card* card, const char* state) { return !strcmp(card->state, state); }

static std::vector<unsigned> numbers(const char* name) {
    std::istringstream words(setting(name, ""));
    return {std::istream_iterator<unsigned>(words), {}};
}

extern "C" {
int nvmlInitWithFlags(unsigned) { return cards = read_cards(), atoi(setting("STANDIN_NVML_STATUS", "0")); }
int nvmlShutdown() { return OK; }
const char* nvmlErrorString(int) { return "stand-in error"; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = cards.size(), OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card** card) {
    *card = &cards.at(index);
    return is(*card, "lost") ? LOST : is(*card, "forbidden") ? NO_PERMISSION : OK;
}
int nvmlDeviceGetName(Card* card, char* text, unsigned size) { return snprintf(text, size, "%s", card->name), OK; }
int nvmlDeviceGetUUID(Card* card, char* text, unsigned size) { return snprintf(text, size, "%s", card->uuid), OK; }
int nvmlDeviceGetMemoryInfo(Card* card, unsigned long long* bytes) {
    bytes[0] = (unsigned long long)card->memory_mib << 20;
    bytes[2] = (unsigned long long)card->used_mib << 20;
    if (is(card, "leaving")) card->used_mib = 1000;
    return bytes[1] = bytes[0] - bytes[2], OK;
}
int nvmlDeviceGetUtilizationRates(Card* card, unsigned* rates) {
    rates[0] = card->load;
    if (is(card, "starting")) card->load = 0;
    return is(card, "bare") ? NOT_SUPPORTED : OK;
}
int nvmlDeviceGetCudaComputeCapability(Card* card, int* major, int* minor) {
    return *major = card->major, *minor = card->minor, is(card, "bare") ? NOT_SUPPORTED : OK;
}
int nvmlDeviceGetMigMode(Card* card, unsigned* now, unsigned* pending) { return *now = *pending = 1, is(card, "mig") ? OK : NOT_SUPPORTED; }
int nvmlSystemGetDriverVersion(char* text, unsigned size) { return snprintf(text, size, "580.65.06"), OK; }
int nvmlDeviceGetTemperature(Card* card, int, unsigned* celsius) { return *celsius = 61, is(card, "bare") ? NOT_SUPPORTED : OK; }

// STANDIN_HISTORY has every card's loads, a second apart and ending now.
struct Sample { unsigned long long microseconds, load; };
int nvmlDeviceGetSamples(Card*, int, unsigned long long, int* type, unsigned* count, Sample* samples) {
    const std::vector<unsigned> loads = numbers("STANDIN_HISTORY");
    *type = 1, *count = loads.size();
    for (size_t i = 0; samples && i < loads.size(); ++i) samples[i] = {(time(nullptr) - (loads.size() - 1 - i)) * 1000000ull, loads[i]};
    return loads.empty() ? NOT_FOUND : OK;
}

// STANDIN_PROCESSES has a card, a pid and its MiB for each context.
struct Process { unsigned pid; unsigned long long bytes; unsigned instances[2]; };
int nvmlDeviceGetComputeRunningProcesses_v3(Card* card, unsigned* count, Process* processes) {
    const std::vector<unsigned> listed = numbers("STANDIN_PROCESSES");
    *count = 0;
    for (size_t i = 0; i < listed.size(); i += 3) {
        if (&cards.at(listed[i]) != card) continue;
        if (processes) processes[*count] = {listed[i + 1], (unsigned long long)listed[i + 2] << 20, {}};
        ++*count;
    }
    return *count && !processes ? INSUFFICIENT_SIZE : OK;
}
// nvmlDeviceGetComputeMode is missing, as functions are in old drivers.
}
