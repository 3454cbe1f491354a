# The Python tests compare its answers with those of Pillow and transformers.
add_executable(image_driver driver.cpp)
target_link_libraries(image_driver PRIVATE lockstep_image)
