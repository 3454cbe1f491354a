lockstep_test(sched SOURCES scheduler_test.cpp DEPENDS lockstep_sched)
