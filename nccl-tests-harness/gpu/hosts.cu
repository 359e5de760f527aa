// Hosts of several ranks: an all-gather by puts along each rail or among all ranks, and then NCCL's own all-reduce.
//
//   hosts RANKS_OF_A_HOST TEAM...      rail or world
#include <vector>

#include "rank.cuh"

constexpr int kContexts = 4, kThreads = 256;
constexpr size_t kPart = 256 << 10, kShare = kContexts * kPart;

// A block has a context, and sends its part of the rank's share to every member of the team.
__global__ void __launch_bounds__(kThreads) all_gather(const ncclDevComm device, bool rail, Window source, Window target, unsigned* wrong) {
  const ncclTeam team = rail ? ncclTeamRail(device) : ncclTeamWorld(device);
  const ncclGin gin(device, blockIdx.x);
  const size_t part = blockIdx.x * kPart;
  if (threadIdx.x < team.nRanks)
    gin.put(team, threadIdx.x, target.handle, device.rank * kShare + part, source.handle, part, kPart, ncclGin_SignalInc{0});
  gin.waitSignal(ncclCoopCta(), 0, team.nRanks);
  gin.flush(ncclCoopCta());
  unsigned mine = 0;
  for (int rank = 0; rank < device.nRanks; rank++) {
    const bool member = !rail || rank % device.lsaSize == device.lsaRank;
    for (size_t at = part + threadIdx.x; at < part + kPart; at += kThreads)
      mine += target.bytes[rank * kShare + at] != (member ? pattern(rank, at) : 0);
  }
  if (mine) atomicAdd(wrong, mine);
}

void gather(const Communicator& job, bool rail, unsigned* wrong) {
  ncclDevCommRequirements needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  needs.ginConnectionType = rail ? NCCL_GIN_CONNECTION_RAIL : NCCL_GIN_CONNECTION_FULL;
  needs.ginContextCount = kContexts;
  needs.ginSignalCount = 1;
  ncclDevComm device;
  CHECK(ncclDevCommCreate(job.comm, &needs, &device));
  const Window source = job.window(kShare), target = job.window(job.ranks * kShare);
  fill<<<8, 512, 0, job.stream>>>(source.bytes, kShare, job.rank);
  all_gather<<<kContexts, kThreads, 0, job.stream>>>(device, rail, source, target, wrong);
  CHECK(cudaGetLastError());
  CHECK(cudaStreamSynchronize(job.stream));
  job.meet();
}

void all_reduce(const Communicator& job, unsigned* wrong) {
  constexpr size_t kCount = 1 << 20;
  unsigned* numbers = zeros<unsigned>(kCount);
  std::vector<unsigned> sums(kCount);
  CHECK(cudaMemsetAsync(numbers, 1 + job.rank, kCount * sizeof *numbers, job.stream));
  CHECK(ncclAllReduce(numbers, numbers, kCount, ncclUint32, ncclSum, job.comm, job.stream));
  CHECK(cudaStreamSynchronize(job.stream));
  CHECK(cudaMemcpy(sums.data(), numbers, kCount * sizeof *numbers, cudaMemcpyDeviceToHost));
  for (const unsigned sum : sums) *wrong += sum != 0x01010101u * (job.ranks * (job.ranks + 1) / 2);
}

int main(int count, char** arguments) {
  unsigned* wrong = pinned<unsigned>();
  {
    const Communicator job;
    CHECK(ncclTeamLsa(job.comm).nRanks != std::stoi(arguments[1]));
    for (int at = 2; at < count; at++) gather(job, arguments[at] == std::string("rail"), wrong);
    all_reduce(job, wrong);
  }
  return verdict(*wrong);
}
