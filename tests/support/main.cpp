#include <gmock/gmock.h>

#include <cstdlib>

int main(int argc, char** argv) {
  // Property tests repeat from run to run unless the caller picks another seed.
  ::setenv("RC_PARAMS", "seed=1", /*overwrite=*/0);
  ::setenv("LOCKSTEP_LOG_LEVEL", "warning", /*overwrite=*/0);
  testing::InitGoogleMock(&argc, argv);
  return RUN_ALL_TESTS();
}
