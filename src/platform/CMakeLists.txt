lockstep_module(platform DEPENDS lockstep_base lockstep::comm)
