lockstep_shared_library(comm FILE lockstep_comm MODULES tensor)
