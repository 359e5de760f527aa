#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| genever_transport::fuzzing::wqes(bytes));
