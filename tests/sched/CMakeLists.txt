lockstep_test(sched
  SOURCES auto_drafts_test.cpp draft_sources_test.cpp
  cache_test.cpp expert_placement_test.cpp moving_test.cpp scheduler_test.cpp
  DEPENDS lockstep_sched)
