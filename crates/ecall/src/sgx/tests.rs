//! Tests that load the enclave in the simulator.
