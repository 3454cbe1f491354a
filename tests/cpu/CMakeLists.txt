lockstep_test(cpu SOURCES kernels_test.cpp platform_test.cpp sampler_test.cpp
              DEPENDS lockstep_cpu lockstep_platform)
