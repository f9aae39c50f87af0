//! Finds the installed library with `pkg-config`, and generates its bindings with `bindgen`.

use std::{env, path::Path, process::Command};

fn run(program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program)
        .args(arguments)
        .output()
        .unwrap_or_else(|error| panic!("cannot run {program}: {error}"));
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{program} failed: {complaint}");
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

fn main() {
    let include_dir = run("pkg-config", &["--variable=includedir", "fovea"]);
    let lib_dir = run("pkg-config", &["--variable=libdir", "fovea"]);
    let header = format!("{include_dir}/fovea.h");

    let bindings = run(
        "bindgen",
        &[
            &header,
            "--with-derive-default",
            "--no-prepend-enum-name",
            "--no-layout-tests",
            "--allowlist-function=fovea_.*",
            "--allowlist-type=fovea_.*",
            "--allowlist-var=FOVEA_.*",
        ],
    );
    let out_dir = env::var("OUT_DIR").expect("Cargo sets OUT_DIR");
    std::fs::write(Path::new(&out_dir).join("fovea.rs"), bindings).expect("OUT_DIR is writable");

    println!("cargo:rerun-if-changed={header}");
    println!("cargo:rerun-if-env-changed=PKG_CONFIG_PATH");
    println!("cargo:rustc-link-search={lib_dir}");
    println!("cargo:rustc-link-lib=fovea");
    println!("cargo:rustc-link-arg=-Wl,-rpath,{lib_dir}");
}
