lockstep_module(sched DEPENDS lockstep_base)
