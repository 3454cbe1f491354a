# The peer of `lockstep bench comm`. Only bench/compare_comm.py builds it.
pkg_check_modules(openmpi QUIET IMPORTED_TARGET ompi-c)
if(openmpi_FOUND)
  add_executable(mpi_collectives EXCLUDE_FROM_ALL mpi_collectives.cpp)
  target_compile_definitions(mpi_collectives PRIVATE OMPI_SKIP_MPICXX)
  target_include_directories(mpi_collectives PRIVATE "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(mpi_collectives PRIVATE PkgConfig::openmpi)
endif()
