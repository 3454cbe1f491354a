lockstep_module(comm
  SOURCES
    blame.cpp
    call.cpp
    channel.cpp
    communicator.cpp
    coordinator.cpp
    fabric.cpp
    group.cpp
    group_bytes.cpp
    handshake.cpp
    host_backend.cpp
    job_secret.cpp
    lane.cpp
    launch.cpp
    lease.cpp
    link.cpp
    mesh.cpp
    message_queue.cpp
    peer_process.cpp
    registry.cpp
    rendezvous.cpp
    setup.cpp
    shared_memory.cpp
    store_client.cpp
    store_server.cpp
    store_table.cpp
    watcher.cpp
    world.cpp
  DEPENDS lockstep_tensor)
target_link_libraries(lockstep_comm PRIVATE OpenSSL::Crypto)
lockstep_shared_library(comm FILE lockstep_comm MODULES tensor comm)
