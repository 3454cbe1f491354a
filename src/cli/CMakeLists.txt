lockstep_module(cli
  SOURCES
    arguments.cpp
    batch/any_splitter.cpp
    batch/decompressor.cpp
    batch/job_files.cpp
    batch/json_splitter.cpp
    batch/line_splitter.cpp
    batch/openai_row.cpp
    batch/parquet_filter.cpp
    batch/parquet_output.cpp
    batch/row_reader.cpp
    batch/splitter.cpp
    batch/table_header.cpp
    batch/table_splitter.cpp
    batch_job.cpp
    bench_comm.cpp
    bench_engine.cpp
    generate.cpp
    info.cpp
    input.cpp
    manifest.cpp
    model_cost.cpp
    model_sampling.cpp
    op_table.cpp
    output.cpp
    output_file.cpp
    prompt_settings.cpp
    rates.cpp
    resident_memory.cpp
    result_format.cpp
    row.cpp
    serve.cpp
    signals.cpp
  DEPENDS lockstep_base lockstep_server lockstep::comm lockstep::lockstep)
target_link_libraries(lockstep_cli PRIVATE CLI11::CLI11 ${CSV_LIBRARY} PkgConfig::zlib
                                           PkgConfig::zstd)

add_executable(lockstep_program main.cpp)
set_target_properties(lockstep_program PROPERTIES OUTPUT_NAME lockstep)
target_link_libraries(lockstep_program PRIVATE lockstep_cli)
add_dependencies(lockstep_program lockstep-worker)
install(TARGETS lockstep_program RUNTIME DESTINATION bin)
