// NVML, as libnvidia-ml.so.1. It numbers by PCI bus, and ignores CUDA_VISIBLE_DEVICES.
#include <ctime>
#include <iterator>

#include "machine.h"

enum { OK, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, LOST = 15 };
constexpr unsigned RECOVERY_ACTION = 230;
static std::vector<Card> cards;

static const char* driver_version() { return setting("FAKE_DRIVER", "580.65.06"); }

static std::vector<unsigned> numbers(const char* name) {
    std::istringstream words(setting(name, ""));
    return {std::istream_iterator<unsigned>(words), {}};
}

// The processes that have a context on the card. FAKE_PROCESSES adds more, each as a card, a pid and its MiB.
static int list_processes(const Card& card, unsigned* count, char* records, size_t record_bytes) {
    std::map<int, long> holders = holders_of(card);
    const std::vector<unsigned> added = numbers("FAKE_PROCESSES");
    for (size_t i = 0; i < added.size(); i += 3)
        if (int(added[i]) == card.index) holders[added[i + 1]] = added[i + 2] * MIB;
    *count = holders.size();
    if (!records) return holders.empty() ? OK : INSUFFICIENT_SIZE;
    for (const auto& [pid, bytes] : holders) {
        const long record[] = {pid, bytes, -1, 0};  // The third has two ids of MIG's.
        memcpy(records, record, record_bytes);
        records += record_bytes;
    }
    return OK;
}

extern "C" {
int nvmlInitWithFlags(unsigned) { return cards = read_cards(), atoi(setting("FAKE_NVML_STATUS", "0")); }
int nvmlInit_v2() { return nvmlInitWithFlags(0); }
int nvmlInit() { return nvmlInitWithFlags(0); }
int nvmlShutdown() { return OK; }
const char* nvmlErrorString(int) { return "fake error"; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = cards.size(), OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card** card) {
    *card = &cards.at(index);
    return (*card)->is("lost") ? LOST : (*card)->is("forbidden") ? NO_PERMISSION : OK;
}
int nvmlDeviceGetName(Card* card, char* text, unsigned size) { return snprintf(text, size, "%s", card->name), OK; }
int nvmlDeviceGetUUID(Card* card, char* text, unsigned size) { return snprintf(text, size, "%s", card->uuid), OK; }
int nvmlDeviceGetMemoryInfo(Card* card, unsigned long long* bytes) {
    bytes[0] = (unsigned long long)card->memory_mib << 20;
    bytes[2] = used_bytes(*card);
    if (card->is("leaving")) card->used_mib = 1000;
    return bytes[1] = bytes[0] - bytes[2], OK;
}
int nvmlDeviceGetUtilizationRates(Card* card, unsigned* rates) {
    rates[0] = card->load;
    if (card->is("starting")) card->load = 0;
    return card->is("bare") ? NOT_SUPPORTED : OK;
}
int nvmlDeviceGetCudaComputeCapability(Card* card, int* major, int* minor) {
    return *major = card->major, *minor = card->minor, card->is("bare") ? NOT_SUPPORTED : OK;
}
int nvmlDeviceGetMigMode(Card* card, unsigned* now, unsigned* pending) { return *now = *pending = 1, card->is("mig") ? OK : NOT_SUPPORTED; }
int nvmlSystemGetDriverVersion(char* text, unsigned size) { return snprintf(text, size, "%s", driver_version()), OK; }
int nvmlDeviceGetTemperature(Card* card, int, unsigned* celsius) { return *celsius = 61, card->is("bare") ? NOT_SUPPORTED : OK; }

// A card in the state "reset" asks for one through its recovery action. No other field is supported.
struct Field { unsigned id, scope; long long microseconds, latency; int type, status; unsigned long long value; };
int nvmlDeviceGetFieldValues(Card* card, int count, Field* fields) {
    for (Field* field = fields; field < fields + count; ++field) {
        field->status = field->id == RECOVERY_ACTION && !card->is("bare") ? OK : NOT_SUPPORTED;
        field->type = 1, field->value = field->status == OK ? card->is("reset") : 1;  // A failed field's value means nothing.
    }
    return OK;
}

// FAKE_HISTORY has every card's loads, a second apart and ending now.
struct Sample { unsigned long long microseconds, load; };
int nvmlDeviceGetSamples(Card*, int, unsigned long long, int* type, unsigned* count, Sample* samples) {
    const std::vector<unsigned> loads = numbers("FAKE_HISTORY");
    *type = 1, *count = loads.size();
    for (size_t i = 0; samples && i < loads.size(); ++i) samples[i] = {(time(nullptr) - (loads.size() - 1 - i)) * 1000000ull, loads[i]};
    return loads.empty() ? NOT_FOUND : OK;
}

// Drivers 535.43 to 535.86 added a field to each record, under the same function's name.
int nvmlDeviceGetComputeRunningProcesses_v3(Card* card, unsigned* count, char* records) {
    const double version = atof(driver_version());
    return list_processes(*card, count, records, version >= 535.43 && version <= 535.86 ? 32 : 24);
}

// Torch looks these up, and only asks for the processes, for the message of an OutOfMemoryError.
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return *version = atoi(setting("FAKE_CUDA_VERSION", "13000")), OK; }
int nvmlDeviceGetHandleByPciBusId_v2() { return OK; }
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count) { return *count = 0, OK; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return NOT_SUPPORTED; }
int nvmlDeviceGetGpuFabricInfoV() { return NOT_SUPPORTED; }
// nvmlDeviceGetComputeMode and nvmlDeviceGetRemappedRows are missing, as functions are in old drivers.
}
