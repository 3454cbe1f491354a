# requests/ is what a stranger's bytes reach first. It needs no engine, so that it can be fuzzed
# alone; whoever uses replies/ or rows/ links the engine.
lockstep_module(protocol DEPENDS lockstep_fields)
