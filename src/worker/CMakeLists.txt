lockstep_module(worker
  SOURCES
    active_request.cpp
    agreement.cpp
    model_runner.cpp
    model_share.cpp
    rank.cpp
    replica.cpp
    resource_plan.cpp
  DEPENDS lockstep_models lockstep_sched lockstep_text)
