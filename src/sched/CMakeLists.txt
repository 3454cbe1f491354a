lockstep_module(sched
  SOURCES block_pool.cpp drafting.cpp expert_placement.cpp sampling_state.cpp scheduler.cpp
          tile_pool.cpp
  DEPENDS lockstep_base)
