# The engine shows only whether a draft was right. The Python tests compare this with torch.
add_executable(draft_driver draft_driver.cpp)
target_link_libraries(draft_driver PRIVATE lockstep_worker lockstep_cpu)
