// A CUDA runtime whose device memory is the host's. `run` preloads it, and states its limits.
#include <cuda_runtime_api.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

constexpr int MOST_GPUS = 16;
constexpr size_t BYTES_OF_A_GPU = size_t{4} << 30;  // few, as the host must have them

using Clock = std::chrono::steady_clock;
using Lock = std::lock_guard<std::recursive_mutex>;

// A copy to pinned memory that nobody has waited for yet.
struct LateCopy {
    long number;
    char* target;
    std::vector<char> bytes;
};

struct Event {
    long copies_before;
    Clock::time_point time;
};

struct State {
    std::recursive_mutex mutex;
    std::map<void*, size_t> device_blocks;
    std::map<const char*, size_t> pinned_blocks;
    std::deque<LateCopy> late_copies;
    long copies = 0;
    bool has_context[MOST_GPUS] = {};
    pid_t owner = 0;
};

State& state = *new State;  // never destroyed, as torch still calls in while the process exits
thread_local int current_gpu = 0;

void open_context() {
    if (state.owner && state.owner != getpid()) {
        fputs("CUDA was used in a forked child\n", stderr);
        abort();
    }
    state.owner = getpid();
    state.has_context[current_gpu] = true;
}

// All pages are touched at once, so that a test can take them from the process's resident memory.
void* map_pages(size_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE;
    void* pages = mmap(nullptr, std::max<size_t>(size, 1), PROT_READ | PROT_WRITE, flags, -1, 0);
    if (pages == MAP_FAILED) {
        perror("the simulated GPU has no memory");
        abort();
    }
    return pages;
}

bool is_pinned(const void* pointer) {
    Lock lock(state.mutex);
    auto address = static_cast<const char*>(pointer);
    auto block = state.pinned_blocks.upper_bound(address);
    if (block == state.pinned_blocks.begin()) return false;
    --block;
    return address < block->first + block->second;
}

bool is_pending(long copy_number) {
    Lock lock(state.mutex);
    return !state.late_copies.empty() && state.late_copies.front().number <= copy_number;
}

cudaError_t finish_copies(long last_number) {
    Lock lock(state.mutex);
    while (is_pending(last_number)) {
        LateCopy& copy = state.late_copies.front();
        memcpy(copy.target, copy.bytes.data(), copy.bytes.size());
        state.late_copies.pop_front();
    }
    return cudaSuccess;
}

// Most calls only answer through a pointer.
template <class Answer, class Value>
cudaError_t answer(Answer* place, Value value) {
    *place = value;
    return cudaSuccess;
}

Event& as_event(cudaEvent_t event) { return *reinterpret_cast<Event*>(event); }

}  // namespace

extern "C" {

// ---- Devices ----

cudaError_t cudaGetDeviceCount(int* count) {
    std::string visible = getenv("CUDA_VISIBLE_DEVICES") ?: "";
    return answer(count, visible.empty() ? 0 : 1 + std::count(visible.begin(), visible.end(), ','));
}

cudaError_t cudaSetDevice(int gpu) {
    current_gpu = gpu;
    open_context();
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
    *properties = {};
    strcpy(properties->name, "Simulated H100");
    properties->major = 9;
    properties->totalGlobalMem = BYTES_OF_A_GPU;
    properties->multiProcessorCount = 132;
    properties->warpSize = 32;
    properties->maxThreadsPerBlock = 1024;
    properties->maxThreadsPerMultiProcessor = 2048;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int* gpu) { return answer(gpu, current_gpu); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return answer(value, 1); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return answer(can, 0); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return cudaSuccess; }

// ---- Memory ----

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    open_context();
    *free = *total = BYTES_OF_A_GPU;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
    open_context();
    Lock lock(state.mutex);
    *pointer = map_pages(size);
    state.device_blocks[*pointer] = size;
    return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
    Lock lock(state.mutex);
    if (pointer) munmap(pointer, state.device_blocks[pointer]);
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
    open_context();
    Lock lock(state.mutex);
    *pointer = map_pages(size);
    state.pinned_blocks[static_cast<char*>(*pointer)] = size;
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void*) { return cudaSuccess; }  // a late copy may still need it

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
    *attributes = {};
    attributes->type = is_pinned(pointer) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t) {
    open_context();
    Lock lock(state.mutex);
    auto source = static_cast<const char*>(from);
    if (kind == cudaMemcpyDeviceToHost && is_pinned(to)) {
        state.late_copies.push_back({++state.copies, static_cast<char*>(to), {source, source + size}});
        memset(to, 0xff, size);  // NaN, in any type of float
        return cudaSuccess;
    }
    // A stream keeps its order, so a copy back to the GPU finds what an earlier one has sent.
    long needed = 0;
    for (const LateCopy& copy : state.late_copies) {
        if (copy.target <= source && source < copy.target + copy.bytes.size()) needed = copy.number;
    }
    finish_copies(needed);
    memmove(to, from, size);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t size, cudaStream_t) {
    memset(pointer, value, size);
    return cudaSuccess;
}

// ---- Streams, which are all one ----

cudaError_t cudaDeviceSynchronize() { return finish_copies(state.copies); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return finish_copies(state.copies); }
cudaError_t cudaStreamQuery(cudaStream_t) { return finish_copies(state.copies); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
    *lowest = 0;
    *highest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
    return answer(stream, reinterpret_cast<cudaStream_t>(new char));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
    return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t, cudaStreamCaptureStatus* status, unsigned long long*, cudaGraph_t*,
    const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
    return answer(status, cudaStreamCaptureStatusNone);
}

// ---- Events. Waiting for one finishes only the copies before it ----

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
    return answer(event, reinterpret_cast<cudaEvent_t>(new Event{}));
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete &as_event(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
    Lock lock(state.mutex);
    as_event(event) = {state.copies, Clock::now()};
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return finish_copies(as_event(event).copies_before);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    return is_pending(as_event(event).copies_before) ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
    std::chrono::duration<float, std::milli> elapsed = as_event(end).time - as_event(start).time;
    return answer(milliseconds, elapsed.count());
}

// ---- The driver, for which this library's name is libcuda.so.1 ----

int cuInit(unsigned) { return 0; }
int cuCtxGetCurrent(void** context) { return answer(context, &current_gpu); }

int cuDevicePrimaryCtxGetState(int gpu, unsigned* flags, int* is_active) {
    *flags = 0;
    return answer(is_active, state.has_context[gpu]);
}

}  // extern "C"
