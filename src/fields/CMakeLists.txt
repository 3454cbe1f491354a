lockstep_module(fields DEPENDS lockstep_base)
