include(Llguidance)

lockstep_module(grammar DEPENDS lockstep_base lockstep_text)
target_compile_definitions(lockstep_grammar PRIVATE
  LOCKSTEP_GRAMMAR_DIR="${LOCKSTEP_GRAMMAR_DIR}" LOCKSTEP_LLGUIDANCE_VERSION="${LLGUIDANCE_VERSION}")
add_dependencies(lockstep_grammar llguidance_host)
