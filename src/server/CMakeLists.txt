lockstep_module(server DEPENDS lockstep_protocol lockstep::lockstep)
