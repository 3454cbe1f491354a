// How the torch plugin gives its communicators settings of their own. It needs no torch.

#include "torch/comm/scoped_variables.h"

#include <thread>

#include "base/env.h"
#include "job.h"

namespace lockstep::comm {
namespace {

TEST(ScopedVariables, EachConstructionSeesItsOwnAndTheTrainersComeBack) {
  const ScopedEnv trainers("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
  run_threads(4, [](int thread) {
    const std::string own = std::to_string(2 + thread);
    for (int round = 0; round < 100; ++round) {
      const aten::ScopedVariables settings(
          {{"TORCH_NCCL_ASYNC_ERROR_HANDLING", own}, {"WAS_NOT_SET", own}});
      std::this_thread::yield();
      EXPECT_EQ(env("TORCH_NCCL_ASYNC_ERROR_HANDLING"), own);
    }
  });
  EXPECT_EQ(env("TORCH_NCCL_ASYNC_ERROR_HANDLING"), "1");
  EXPECT_EQ(std::getenv("WAS_NOT_SET"), nullptr);
}

}  // namespace
}  // namespace lockstep::comm
