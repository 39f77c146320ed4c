// A stand-in for libnvidia-ml.so.1. It numbers by PCI bus, and ignores CUDA_VISIBLE_DEVICES.
#include "machine.h"

enum { OK, NOT_SUPPORTED = 3, NO_PERMISSION = 4, LOST = 15 };
static std::vector<Card> cards;

static bool is(const Card* card, const char* state) { return !strcmp(card->state, state); }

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
// nvmlDeviceGetComputeMode is missing, as functions are in old drivers.
}
