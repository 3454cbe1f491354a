lockstep_test(sched SOURCES expert_placement_test.cpp scheduler_test.cpp DEPENDS lockstep_sched)
