// The allocator lets one kernel use different 512-byte runs of a page through different addresses, and lets the next
// kernel swap them. This program counts the words that the hardware gets wrong, for each way of launching.
#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

namespace {

constexpr size_t kPage = 2 << 20;
constexpr unsigned kWords = kPage / sizeof(unsigned);
constexpr unsigned kWordsInRun = 512 / sizeof(unsigned);
constexpr unsigned kThreads = 256;
constexpr unsigned kBatch = 200;
constexpr unsigned kBatches = 50;

template <class Result>
void must(Result result, int line = __builtin_LINE()) {
  if (result == 0) return;
  std::fprintf(stderr, "CUDA error %d at line %d\n", static_cast<int>(result), line);
  std::exit(1);
}

__global__ void count_up(unsigned* home, unsigned* view, unsigned turn) {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
#endif
  const unsigned word = blockIdx.x * kThreads + threadIdx.x;
  ++((word / kWordsInRun + turn) % 2 == 0 ? home : view)[word];
}

unsigned* map_anew(CUmemGenericAllocationHandle page) {
  CUdeviceptr address = 0;
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, 0}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  must(cuMemAddressReserve(&address, kPage, 0, 0, 0));
  must(cuMemMap(address, kPage, 0, page, 0));
  must(cuMemSetAccess(address, kPage, &access, 1));
  return reinterpret_cast<unsigned*>(address);
}

long wrong_words(unsigned* home, unsigned* view, bool overlapped, bool in_graph) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t launch{kWords / kThreads, kThreads, 0, nullptr, &overlap, overlapped ? 1U : 0U};
  must(cudaStreamCreate(&launch.stream));
  must(cudaMemsetAsync(home, 0, kPage, launch.stream));
  const auto queue_batch = [&] {
    for (unsigned turn = 0; turn < kBatch; ++turn) must(cudaLaunchKernelEx(&launch, count_up, home, view, turn));
  };

  cudaGraphExec_t replay = nullptr;
  if (in_graph) {
    cudaGraph_t graph = nullptr;
    must(cudaStreamBeginCapture(launch.stream, cudaStreamCaptureModeGlobal));
    queue_batch();
    must(cudaStreamEndCapture(launch.stream, &graph));
    must(cudaGraphInstantiateWithFlags(&replay, graph, 0));
  }
  for (unsigned batch = 0; batch < kBatches; ++batch)
    in_graph ? must(cudaGraphLaunch(replay, launch.stream)) : queue_batch();

  std::vector<unsigned> words(kWords);
  must(cudaMemcpy(words.data(), view, kPage, cudaMemcpyDeviceToHost));
  return kWords - std::count(words.begin(), words.end(), kBatch * kBatches);
}

}  // namespace

int main() {
  must(cudaFree(nullptr));
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
  CUmemGenericAllocationHandle page = 0;
  must(cuMemCreate(&page, kPage, &properties, 0));
  unsigned* home = map_anew(page);
  unsigned* view = map_anew(page);
  for (const bool in_graph : {false, true}) {
    for (const bool overlapped : {false, true}) {
      std::printf("%s, %s: %ld\n", in_graph ? "graph" : "stream", overlapped ? "dependent launch" : "plain",
                  wrong_words(home, view, overlapped, in_graph));
    }
  }
}
