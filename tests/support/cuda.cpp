// A stand-in for libcuda.so.1. It numbers fastest first, obeys CUDA_VISIBLE_DEVICES, and refuses what the real one does.
// A "cubin" is the path of a library that was built from CUDA source with host_cuda.h.
#include <dlfcn.h>

#include <algorithm>

#include "machine.h"

enum { OK, INVALID_VALUE, NO_DEVICE = 100, INVALID_DEVICE, INVALID_IMAGE = 200, INVALID_CONTEXT, INVALID_HANDLE = 400, NOT_FOUND = 500, LAUNCH_FAILED = 719 };

struct Loaded {
    void* address;
    Card* context;
};

static std::vector<Card> visible;
static thread_local std::vector<Card*> contexts;

static void list_cards() {
    std::vector<Card> cards;
    for (const Card& card : read_cards())
        if (strcmp(card.state, "lost") && strcmp(card.state, "forbidden")) cards.push_back(card);
    if (strcmp(setting("CUDA_DEVICE_ORDER", ""), "PCI_BUS_ID"))
        std::stable_sort(cards.begin(), cards.end(), [](auto& a, auto& b) { return a.fastest_first < b.fastest_first; });
    if (!getenv("CUDA_VISIBLE_DEVICES")) return void(visible = cards);
    std::istringstream entries(getenv("CUDA_VISIBLE_DEVICES"));
    for (std::string entry; getline(entries, entry, ',');) {
        size_t place = 0;
        if (entry.rfind("GPU-", 0)) place = atoi(entry.c_str());
        else while (place < cards.size() && std::string(cards[place].uuid).rfind(entry, 0)) ++place;
        if (place >= cards.size()) return;
        visible.push_back(cards[place]);
    }
}

extern "C" {
long standin_launches;
void* standin_stream;
int standin_context_depth() { return contexts.size(); }

int cuInit(unsigned) {
    if (visible.empty()) list_cards();
    return visible.empty() ? NO_DEVICE : atoi(setting("STANDIN_CUDA_STATUS", "0"));
}
int cuDriverGetVersion(int* version) { return *version = atoi(setting("STANDIN_CUDA_VERSION", "13000")), OK; }
int cuGetErrorName(int status, const char** name) { return *name = status == LAUNCH_FAILED ? "CUDA_ERROR_LAUNCH_FAILED" : nullptr, OK; }
int cuDeviceGetCount(int* count) { return *count = visible.size(), OK; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, size_t(ordinal) < visible.size() ? OK : INVALID_DEVICE; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
    return *value = attribute == 75 ? visible.at(device).major : visible.at(device).minor, attribute == 75 || attribute == 76 ? OK : INVALID_VALUE;
}
int cuDeviceGetUuid_v2(unsigned char* bytes, int device) {
    const char* text = visible.at(device).uuid + 3;
    for (int i = 0; i < 16; ++i, text += 2) sscanf(text += *text == '-', "%2hhx", bytes + i);
    return OK;
}
int cuDevicePrimaryCtxRetain(Card** context, int device) { return *context = &visible.at(device), OK; }
int cuCtxPushCurrent_v2(Card* context) { return contexts.push_back(context), OK; }
int cuCtxPopCurrent_v2(Card** context) { return contexts.empty() ? INVALID_CONTEXT : (*context = contexts.back(), contexts.pop_back(), OK); }
int cuModuleLoadData(Loaded** module, const char* image) {
    if (contexts.empty()) return INVALID_CONTEXT;
    *module = new Loaded{dlopen(image, RTLD_NOW), contexts.back()};
    return (*module)->address ? OK : INVALID_IMAGE;
}
int cuModuleGetFunction(Loaded** function, Loaded* module, const char* name) {
    *function = new Loaded{dlsym(module->address, (std::string("launch_") + name).c_str()), module->context};
    return (*function)->address ? OK : NOT_FOUND;
}
int cuLaunchKernel(Loaded* function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads, unsigned block_y,
                   unsigned block_z, unsigned shared_bytes, void* stream, void** parameters, void** extra) {
    if (contexts.empty()) return INVALID_CONTEXT;
    if (contexts.back() != function->context) return INVALID_HANDLE;
    if (!blocks || blocks >> 31 || !threads || threads > 1024 || !parameters || extra) return INVALID_VALUE;
    if (grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1 || shared_bytes) return INVALID_VALUE;  // not emulated
    ++standin_launches;
    standin_stream = stream;
    return reinterpret_cast<bool (*)(unsigned, unsigned, void**)>(function->address)(blocks, threads, parameters) ? OK : LAUNCH_FAILED;
}
}
