# cmake -GNinja -S examples/cpp -B build-example -DCMAKE_PREFIX_PATH=<where Lockstep is installed>
cmake_minimum_required(VERSION 3.25)
project(lockstep_example LANGUAGES CXX)

find_package(lockstep REQUIRED)

add_executable(stream_and_abort stream_and_abort.cpp)
target_link_libraries(stream_and_abort PRIVATE lockstep::lockstep)
