lockstep_module(platform SOURCES recorder.cpp DEPENDS lockstep_base lockstep::comm)
