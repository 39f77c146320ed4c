#include "process.h"

#include <sys/mman.h>

#include <algorithm>
#include <mutex>

int fake_computes = 1;
int sticky_error;
bool stuck;
Graph* capture;
long replayed_launches;
long threads_run;
thread_local int current_device;

namespace {

constexpr long CONTEXT_MIB = 300;
constexpr size_t ARENA_BYTES = size_t(1) << 38;  // of addresses only
constexpr size_t ALIGNMENT = 2 * MIB;

struct Block {
    size_t size;
    int place;
};

// These are never destroyed, because torch frees memory from its own destructors.
auto& blocks = *new std::map<const char*, Block>;
auto& blocks_lock = *new std::recursive_mutex;
char* arena;  // The cards' addresses, followed by as many that back them.
size_t arena_used;
long touched_bytes, neighbours_bytes;
thread_local long launches_of_thread;

std::vector<Card> list_visible() {
    std::vector<Card> cards, listed;
    for (const Card& card : read_cards())
        if (card.opens()) cards.push_back(card);
    if (strcmp(setting("CUDA_DEVICE_ORDER", ""), "PCI_BUS_ID"))
        std::stable_sort(cards.begin(), cards.end(), [](auto& a, auto& b) { return a.fastest_first < b.fastest_first; });
    if (!getenv("CUDA_VISIBLE_DEVICES")) return cards;
    std::istringstream entries(getenv("CUDA_VISIBLE_DEVICES"));
    for (std::string entry; getline(entries, entry, ',');) {
        size_t place = 0;
        if (entry.rfind("GPU-", 0)) place = atoi(entry.c_str());
        else while (place < cards.size() && std::string(cards[place].uuid).rfind(entry, 0)) ++place;
        if (place >= cards.size()) break;
        listed.push_back(cards[place]);
    }
    return listed;
}

Ledger* new_ledger() {
    const int file = open(machine_file("ledger-" + std::to_string(getpid())).c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (file < 0) return new Ledger();
    if (flock(file, LOCK_EX) || ftruncate(file, sizeof(Ledger))) refuse("the ledger cannot be written");
    return static_cast<Ledger*>(mmap(nullptr, sizeof(Ledger), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
}

char* map_pages(void* address, size_t size, int protection) {
    void* pages = mmap(address, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0), -1, 0);
    if (pages == MAP_FAILED) refuse("the host has no addresses left");
    return static_cast<char*>(pages);
}

// Addresses are never used twice, so that a stale one is always found out.
char* card_pages(size_t size) {
    if (!arena) arena = map_pages(nullptr, 2 * ARENA_BYTES, PROT_NONE);
    char* address = arena + arena_used;
    arena_used += (size / ALIGNMENT + 1) * ALIGNMENT;
    if (arena_used > ARENA_BYTES) refuse("the cards have no addresses left");
    char* backing = map_pages(fake_backing(address), size, PROT_READ | PROT_WRITE);
    if (fake_computes) {
        // memory_guard.py watches all processes together, but too slowly for one huge block.
        if (touched_bytes + long(size) > atol(setting("FAKE_HOST_MIB", "0")) * MIB) refuse("that much card memory would endanger the host");
        memset(backing, 0xff, size);  // NaN in every float type
    }
    return address;
}

}  // namespace

const std::vector<Card>& visible_cards() {
    static const auto& cards = *new std::vector<Card>(list_visible());
    return cards;
}

int device_attribute(int which, int ordinal) {
    switch (which) {
        case 1 ... 3: return 1024;       // threads in a block, and along x and y
        case 5: return 2147483647;       // blocks along x
        case 6: case 7: return 65535;    // along y and z
        case 8: case 97: return 49152;   // shared bytes of a block
        case 10: return 32;              // the warp
        case 16: return 56;              // multiprocessors
        case 39: return 2048;            // threads on one
        case 75: return visible_cards().at(ordinal).major;
        case 76: return visible_cards().at(ordinal).minor;
        default: return 0;
    }
}

void write_uuid(unsigned char* bytes, int ordinal) {
    const char* text = visible_cards().at(ordinal).uuid + strlen("GPU");
    for (int i = 0; i < 16; ++i, text += 2) sscanf(text += *text == '-', "%2hhx", bytes + i);
}

Ledger& ledger() {
    static Ledger* own = new_ledger();
    return *own;
}

bool has_context(int ordinal) { return ledger().bytes[visible_cards().at(ordinal).index]; }

int open_context(int ordinal) {
    const int index = visible_cards().at(ordinal).index;
    if (!has_context(ordinal)) ledger().bytes[index] = fault("context", index).value_or(CONTEXT_MIB) * MIB;
    return sticky_error;
}

long fake_launches_of_thread() { return launches_of_thread; }

int launch_for_library() {
    capture ? ++capture->launches : count(&Ledger::library_launches);
    ++launches_of_thread;
    return open_context();
}

void refuse(const std::string& why) {
    fprintf(stderr, "Fake CUDA: %s.\n", why.c_str());
    abort();
}

int place_of(const void* pointer) {
    std::lock_guard held(blocks_lock);
    const char* address = static_cast<const char*>(pointer);
    auto block = blocks.upper_bound(address);
    if (block == blocks.begin()) return PAGEABLE;
    --block;
    return address < block->first + block->second.size ? block->second.place : PAGEABLE;
}

long free_bytes() { return std::max(current_card().memory_mib * MIB - used_bytes(current_card()) - neighbours_bytes, 0L); }

void let_neighbour_leave_only(long bytes) { neighbours_bytes += free_bytes() - bytes; }

int allocate(void** address, size_t size, int place) {
    if (int status = open_context()) return status;
    std::lock_guard held(blocks_lock);
    if (place != PINNED && long(size) > free_bytes()) return OUT_OF_MEMORY;
    if (!size) return *address = nullptr, OK;
    char* pages = place == PINNED ? map_pages(nullptr, size, PROT_READ | PROT_WRITE) : card_pages(size);
    blocks[pages] = {size, place};
    if (place != PINNED) {
        ledger().bytes[current_card().index] += size;
        touched_bytes += size;
    }
    return *address = pages, OK;
}

void release(void* address) {
    std::lock_guard held(blocks_lock);
    const auto block = blocks.find(static_cast<char*>(address));
    if (block == blocks.end()) return;
    const auto [size, place] = block->second;
    blocks.erase(block);
    if (place == PINNED) return void(munmap(address, size));
    map_pages(fake_backing(address), size, PROT_NONE);
    ledger().bytes[visible_cards()[place].index] -= size;
    touched_bytes -= size;
}

char* fake_backing(const void* pointer) {
    char* address = static_cast<char*>(const_cast<void*>(pointer));
    return arena && address >= arena && address < arena + ARENA_BYTES ? address + ARENA_BYTES : address;
}
