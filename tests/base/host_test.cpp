#include "base/os/host.h"

#include <gtest/gtest.h>

#include "support/temp_dir.h"

namespace lockstep {
namespace {

TEST(Host, TakesTheTightestCgroupV2Ancestor) {
  const TempDir root;
  root.write("proc/meminfo", "MemTotal: 900 kB\nMemAvailable: 800 kB\n");
  EXPECT_EQ(available_host_memory(root.path()), 800 * 1024);

  root.write("proc/self/cgroup", "0::/pod/job\n");
  root.write("sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  root.write("sys/fs/cgroup/pod/job/memory.max", "max\n");
  root.write("sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
  root.write("sys/fs/cgroup/pod/memory.max", "5000\n");
  root.write("sys/fs/cgroup/pod/memory.current", "4000\n");
  root.write("sys/fs/cgroup/pod/memory.stat", "anon 1000\ninactive_file 2000\nactive_file 500\n");
  EXPECT_EQ(allowed_cpus(root.path()), 1);
  EXPECT_EQ(available_host_memory(root.path()), 3500);
}

TEST(Host, StaysBelowTheLimitAtWhichTheKernelThrottles) {
  const TempDir root;
  root.write("proc/self/cgroup", "0::/job\n");
  root.write("sys/fs/cgroup/job/memory.current", "1000\n");
  for (const auto& [high, max, expected] : {std::tuple{"3000", "max", 2000},
                                            {"3000", "5000", 2000},
                                            {"7000", "5000", 4000},
                                            {"max", "5000", 4000}}) {
    root.write("sys/fs/cgroup/job/memory.high", high);
    root.write("sys/fs/cgroup/job/memory.max", max);
    EXPECT_EQ(available_host_memory(root.path()), expected) << high << " and " << max;
  }
}

TEST(Host, ReadsCgroupV1) {
  const TempDir root;
  root.write("proc/self/cgroup", "4:memory:/job\n3:cpu,cpuacct:/job\n");
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "100000\n");
  root.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  root.write("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n");
  EXPECT_EQ(allowed_cpus(root.path()), 1);
  EXPECT_EQ(available_host_memory(root.path()), 4000);
}

}  // namespace
}  // namespace lockstep
