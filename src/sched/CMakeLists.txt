lockstep_module(sched SOURCES block_pool.cpp sampling_state.cpp scheduler.cpp DEPENDS lockstep_base)
