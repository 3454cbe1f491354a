lockstep_test(sched
  SOURCES cache_test.cpp expert_placement_test.cpp moving_test.cpp scheduler_test.cpp
  DEPENDS lockstep_sched)
