// NCCL, through a file that the ranks map. Unlike the real one it makes the host wait, and checks that all ranks agree.
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <ctime>

#include "process.h"

namespace {

enum { SUCCESS, CUDA_ERROR, SYSTEM_ERROR, INVALID_ARGUMENT = 4, INVALID_USAGE };
enum { SUM = 0, INT64 = 4, FLOAT32 = 7, FLOAT64 = 8 };
constexpr size_t TYPE_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
constexpr size_t CHUNK_BYTES = MIB;
constexpr long ALL_REDUCE = -1;  // A broadcast is known by its root.

// What a rank takes in /dev/shm if its card has no peer access: the buffers of two channels, or for sockets the proxy's pool.
constexpr long SHM_TRANSPORT_BYTES = 2 * 9637888, SOCKET_TRANSPORT_BYTES = 34210184;

struct Id {
    char name[128];
};

struct Shared {
    std::atomic<long> arrivals;
    struct {
        int card;
        std::array<long, 3> call;
        alignas(8) char chunk[CHUNK_BYTES];
    } ranks[MAX_CARDS];
};

struct Communicator {
    int rank, size, device;
    Shared* shared;
    long meetings = 0;

    void meet() {
        ++meetings;
        ++shared->arrivals;
        while (shared->arrivals < meetings * size) usleep(200);
    }
};

std::string last_words;

int fail(int status, const std::string& text) { return last_words = text, status; }

bool uses_peers() { return strcmp(setting("NCCL_P2P_DISABLE", "0"), "1"); }

bool is_first_to_make(const std::string& path) {
    const int file = open(path.c_str(), O_CREAT | O_EXCL | O_WRONLY, 0600);
    return file >= 0 && !close(file);
}

// Returns whether a fault has taken the place of the collective.
bool meets_fault(long number) {
    const Card& card = current_card();
    if (fault("peers-hang") && uses_peers()) stuck = true;
    if (fault("stall", card.index) == number && is_first_to_make(machine_file("stalled-" + std::to_string(card.index)))) stuck = true;
    if (fault("lose", card.index) == number && is_first_to_make(card.loss_file())) sticky_error = LAUNCH_FAILED;
    return stuck || sticky_error || (fault("peers-lose") && uses_peers());
}

template <class T>
void add_chunks(const Communicator& c, char* to, size_t bytes) {
    for (size_t i = 0; i < bytes / sizeof(T); ++i) {
        T sum = 0;
        for (int rank = 0; rank < c.size; ++rank) sum += reinterpret_cast<T*>(c.shared->ranks[rank].chunk)[i];
        reinterpret_cast<T*>(to)[i] = sum;
    }
}

int collective(Communicator& c, long kind, const void* from, void* to, size_t values, int type) {
    if (values && (place_of(from) != c.device || place_of(to) != c.device)) return fail(INVALID_ARGUMENT, "The buffer is not on the communicator's card");
    if (meets_fault(count(&Ledger::collectives))) return SUCCESS;

    auto& own = c.shared->ranks[c.rank];
    own.call = {kind, long(values), type};
    c.meet();
    for (int rank = 0; rank < c.size; ++rank)
        if (c.shared->ranks[rank].call != own.call) refuse("the ranks' collectives differ, which would hang NCCL or spoil its sums");
    c.meet();

    const size_t total = fake_computes ? values * TYPE_BYTES[type] : 0;
    for (size_t done = 0; done < total; done += CHUNK_BYTES) {
        const size_t bytes = std::min(CHUNK_BYTES, total - done);
        char* result = fake_backing(to) + done;
        memcpy(own.chunk, fake_backing(from) + done, bytes);
        c.meet();
        if (kind != ALL_REDUCE) memcpy(result, c.shared->ranks[kind].chunk, bytes);
        else if (type == FLOAT32) add_chunks<float>(c, result, bytes);
        else if (type == INT64) add_chunks<int64_t>(c, result, bytes);
        else add_chunks<double>(c, result, bytes);
        c.meet();
    }
    return SUCCESS;
}

int start_up_error(int ranks) {
    if (fault("nccl")) return fail(SYSTEM_ERROR, "Bootstrap : no socket interface found");
    for (const Card& card : read_cards())  // The real one opens all of NVML's, whatever CUDA_VISIBLE_DEVICES says.
        if (!card.opens()) return fail(SYSTEM_ERROR, "nvmlDeviceGetHandleByIndex(" + std::to_string(card.index) + ") failed: Unknown Error");
    const long each = getenv("NCCL_SHM_DISABLE") ? SOCKET_TRANSPORT_BYTES : SHM_TRANSPORT_BYTES;
    if (const auto mib = fault("shm"); mib && ranks * each > *mib * MIB)
        return fail(SYSTEM_ERROR, "Error while creating shared memory segment /dev/shm/nccl-AbC123 (size " + std::to_string(each) + ")");
    return SUCCESS;
}

}  // namespace

extern "C" {
int ncclGetVersion(int* version) { return *version = NCCL_VERSION, SUCCESS; }
const char* ncclGetErrorString(int status) { return status == SYSTEM_ERROR ? "unhandled system error (run with NCCL_DEBUG=INFO for details)" : "invalid usage"; }
const char* ncclGetLastError() { return last_words.c_str(); }
int ncclGetUniqueId(Id* id) { return *id = {}, snprintf(id->name, sizeof id->name, "nccl-%d-%ld", getpid(), long(clock())), SUCCESS; }

int ncclCommInitRank(Communicator** made, int size, Id id, int rank) {
    if (open_context()) return fail(CUDA_ERROR, "Cuda failure");
    if (int status = start_up_error(size)) return status;
    if (const auto mib = fault("neighbour", current_card().index)) let_neighbour_leave_only(*mib * MIB);

    const int file = open(machine_file(id.name).c_str(), O_RDWR | O_CREAT, 0600);
    if (file < 0 || ftruncate(file, sizeof(Shared))) refuse("NCCL's file cannot be made");
    auto* shared = static_cast<Shared*>(mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    close(file);
    shared->ranks[rank].card = current_card().index;
    *made = new Communicator{rank, size, current_device, shared};
    (*made)->meet();
    unlink(machine_file(id.name).c_str());
    for (int other = 0; other < size; ++other)
        if (other != rank && shared->ranks[other].card == current_card().index) return fail(INVALID_USAGE, "Duplicate GPU detected");
    return SUCCESS;
}
int ncclCommInitRankConfig(Communicator** made, int size, Id id, int rank) { return ncclCommInitRank(made, size, id, rank); }
int ncclCommGetAsyncError(void*, int* error) { return *error = SUCCESS, SUCCESS; }
int ncclCommCount(Communicator* c, int* size) { return *size = c->size, SUCCESS; }
int ncclCommUserRank(Communicator* c, int* rank) { return *rank = c->rank, SUCCESS; }
int ncclCommFinalize() { return SUCCESS; }
int ncclCommDestroy() { return SUCCESS; }
int ncclCommAbort() { return SUCCESS; }
int ncclGroupStart() { return SUCCESS; }
int ncclGroupEnd() { return SUCCESS; }

int ncclAllReduce(const void* from, void* to, size_t values, int type, int operation, Communicator* c) {
    if (operation != SUM || (type != FLOAT32 && type != FLOAT64 && type != INT64)) refuse("it can only sum floats, doubles and 64-bit integers");
    return collective(*c, ALL_REDUCE, from, to, values, type);
}
int ncclBroadcast(const void* from, void* to, size_t values, int type, int root, Communicator* c) { return collective(*c, root, from, to, values, type); }
int ncclBcast(void* both, size_t values, int type, int root, Communicator* c) { return collective(*c, root, both, both, values, type); }

// So that a program which asks finds /dev/shm as small as NCCL does.
int statvfs64(const char* path, struct statvfs64* figures) noexcept {
    const int status = reinterpret_cast<decltype(&statvfs64)>(dlsym(RTLD_NEXT, "statvfs64"))(path, figures);
    if (const auto mib = fault("shm"); mib && !status && !strcmp(path, "/dev/shm")) figures->f_bavail = *mib * MIB / figures->f_frsize;
    return status;
}
}
