# What a stranger's bytes reach first. It needs no engine, so that it can be fuzzed alone. The
# Python package reads its arguments with it too.
lockstep_module(protocol
  SOURCES
    protocol/access.cpp
    protocol/control_fields.cpp
    protocol/fields.cpp
    protocol/job.cpp
    protocol/openai_requests.cpp
    protocol/sglang_requests.cpp
    protocol/target.cpp
    replies/sglang_reply.cpp
  DEPENDS lockstep_base)

lockstep_module(server
  SOURCES
    control_routes.cpp
    control_turns.cpp
    footprint.cpp
    generation.cpp
    generation_queue.cpp
    generation_routes.cpp
    http/connection.cpp
    http/event_loop.cpp
    http/exchange.cpp
    http/listener.cpp
    http/memory_budget.cpp
    http/request_body.cpp
    http/worker_pool.cpp
    info_routes.cpp
    metrics.cpp
    replies/errors.cpp
    replies/openai_format.cpp
    replies/openai_logprobs.cpp
    replies/sglang_format.cpp
    replies/text_offsets.cpp
    replies/token_names.cpp
    reply_writer.cpp
    router.cpp
    server.cpp
    weight_uploads.cpp
  DEPENDS lockstep_protocol lockstep::lockstep)
target_link_libraries(lockstep_server PRIVATE Boost::headers)
