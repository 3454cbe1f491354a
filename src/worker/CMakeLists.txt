lockstep_module(worker
  SOURCES
    active_request.cpp
    agreement.cpp
    controller.cpp
    host_detour.cpp
    model_runner.cpp
    model_share.cpp
    rank.cpp
    replica.cpp
    resource_plan.cpp
    sample_reader.cpp
    weight_exchange.cpp
    weight_store.cpp
  DEPENDS lockstep_models lockstep_sched lockstep_text)
