// The driver API of libcuda.so.1. It numbers fastest first, obeys CUDA_VISIBLE_DEVICES, and refuses what the real one does.
//
// A cubin cannot run here, so its twin does: the same source, built for the host with host_cuda.h.
#include <dlfcn.h>

#include "process.h"

namespace {

struct Module {
    void* twin;                    // null for the kernels that torch compiles as it runs, which values.py computes
    long context;                  // a card's ordinal plus one
    size_t argument_bytes;         // 0 if the kernels work on CPU tensors, so that nothing is checked
    std::vector<size_t> pointers;  // their offsets in the argument
};

struct Function {
    bool (*run)(unsigned blocks, unsigned threads, void** parameters);
    Module* module;
};

thread_local std::vector<long> pushed_contexts;
thread_local Module next_module;

long current_context() {
    if (!pushed_contexts.empty()) return pushed_contexts.back();
    const bool bound_by_runtime = getenv("FAKE_FOLDER") && has_context(current_device);
    return bound_by_runtime ? current_device + 1 : 0;
}

bool has_code_for(const unsigned char* cubin, const Card& card) {
    const int built = cubin[8] >= 8 ? cubin[49] : cubin[48];  // It is in e_flags, at a place that depends on the ABI's version.
    return built / 10 == card.major && built % 10 <= card.minor;
}

// Points the argument at the memory that backs the card's. False if it has an address of the host's or of another card's.
bool translate(std::vector<char>& argument, const Module& module) {
    for (size_t offset : module.pointers) {
        void*& pointer = *reinterpret_cast<void**>(&argument[offset]);
        if (pointer && place_of(pointer) != module.context - 1) return false;
        pointer = fake_backing(pointer);
    }
    return true;
}

}  // namespace

extern "C" {
void* fake_last_stream;
int fake_context_depth() { return pushed_contexts.size(); }
Ledger* fake_ledger() { return &ledger(); }

// Gives the twin of the next cubin that this thread loads, and says where its kernels' argument has addresses.
void fake_announce_twin(const char* path, size_t argument_bytes, const size_t* pointers, size_t count) {
    next_module = {dlopen(path, RTLD_NOW), 0, argument_bytes, {pointers, pointers + count}};
    if (!next_module.twin) refuse(dlerror());
}

int cuInit(unsigned) { return visible_cards().empty() ? NO_DEVICE : atoi(setting("FAKE_CUDA_STATUS", "0")); }
int cuDriverGetVersion(int* version) { return *version = atoi(setting("FAKE_CUDA_VERSION", "13000")), OK; }

int cuGetErrorName(int status, const char** name) {
    static const std::map<int, const char*> names = {
        {OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY"},
        {NO_BINARY_FOR_GPU, "CUDA_ERROR_NO_BINARY_FOR_GPU"},
        {ILLEGAL_ADDRESS, "CUDA_ERROR_ILLEGAL_ADDRESS"},
        {LAUNCH_FAILED, "CUDA_ERROR_LAUNCH_FAILED"},
    };
    *name = names.count(status) ? names.at(status) : nullptr;
    return *name ? OK : INVALID_VALUE;
}
int cuGetErrorString(int status, const char** text) { return cuGetErrorName(status, text); }

int cuGetExportTable() { return NOT_FOUND; }  // NVRTC 13 asks for the driver's cache, and does without.
int cuLogsRegisterCallback() { return OK; }
int cuLogsUnregisterCallback() { return OK; }

int cuDeviceGetCount(int* count) { return *count = visible_cards().size(), OK; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, size_t(ordinal) < visible_cards().size() ? OK : INVALID_DEVICE; }
int cuDeviceGetAttribute(int* value, int which, int device) { return *value = device_attribute(which, device), OK; }
int cuDeviceGetUuid_v2(unsigned char* bytes, int device) { return write_uuid(bytes, device), OK; }

int cuDevicePrimaryCtxRetain(long* context, int device) { return *context = device + 1, open_context(device); }
int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) { return *flags = 0, *active = has_context(device), OK; }
int cuCtxGetCurrent(long* context) { return *context = current_context(), OK; }
int cuCtxSetCurrent(long context) { return current_device = context - 1, OK; }
int cuCtxPushCurrent_v2(long context) { return pushed_contexts.push_back(context), OK; }
int cuCtxPopCurrent_v2(long* context) {
    if (pushed_contexts.empty()) return INVALID_CONTEXT;
    *context = pushed_contexts.back();
    return pushed_contexts.pop_back(), OK;
}

// The image is a cubin, PTX, or for kernels that work on CPU tensors just the path of their twin.
int cuModuleLoadData(Module** module, const char* image) {
    Module loaded = next_module;
    loaded.context = current_context();
    next_module = {};
    if (!loaded.context) return INVALID_CONTEXT;
    if (sticky_error) return sticky_error;
    const Card& card = visible_cards()[loaded.context - 1];
    if (image[0] == '/' && !(loaded.twin = dlopen(image, RTLD_NOW))) return INVALID_IMAGE;
    if (!strncmp(image, "\177ELF", 4) && !has_code_for(reinterpret_cast<const unsigned char*>(image), card)) return NO_BINARY_FOR_GPU;
    if (loaded.twin && fault("no-room-for-code", card.index)) return OUT_OF_MEMORY;
    return *module = new Module(loaded), OK;
}

int cuModuleGetFunction(Function** function, Module* module, const char* name) {
    void* entry = module->twin ? dlsym(module->twin, (std::string("launch_") + name).c_str()) : nullptr;
    *function = new Function{reinterpret_cast<decltype(Function::run)>(entry), module};
    return module->twin && !entry ? NOT_FOUND : OK;
}

int cuLaunchKernel(Function* function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads, unsigned block_y,
                   unsigned block_z, unsigned shared_bytes, void* stream, void** parameters, void** extra) {
    const Module& module = *function->module;
    if (!module.twin) return launch_for_library();
    if (pushed_contexts.empty()) return INVALID_CONTEXT;  // The project must not count on the thread's own.
    if (pushed_contexts.back() != module.context) return INVALID_HANDLE;
    if (!blocks || blocks >> 31 || !threads || threads > 1024 || !parameters || extra) return INVALID_VALUE;
    if (grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1 || shared_bytes) return INVALID_VALUE;  // not emulated
    if (sticky_error) return sticky_error;
    fake_last_stream = stream;
    if (capture && capture->stream != stream) return break_capture();
    const long launches = capture ? (++capture->launches, -1) : count(&Ledger::own_launches);
    if (!module.argument_bytes) return function->run(blocks, threads, parameters) ? OK : LAUNCH_FAILED;

    if (fault("endless", visible_cards()[module.context - 1].index) == launches) stuck = true;

    // As on a card, a kernel that faults is launched without complaint, and a later call reports it.
    const char* given = static_cast<char*>(parameters[0]);
    const bool faulty = fault("kernel", visible_cards()[module.context - 1].index) == launches;
    captured_or_done([=, &module, original = std::vector<char>(given, given + module.argument_bytes)] {
        threads_run += long(blocks) * threads;
        std::vector<char> argument = original;
        void* translated = argument.data();
        if (!translate(argument, module) || faulty) sticky_error = ILLEGAL_ADDRESS;
        else if (fake_computes && !function->run(blocks, threads, &translated)) sticky_error = LAUNCH_FAILED;
    });
    return OK;
}
}
