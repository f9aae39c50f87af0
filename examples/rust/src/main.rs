//! Causal attention from Rust. With equal scores, each query gets the mean of the values it sees.

#[allow(dead_code, non_camel_case_types)]
mod fovea {
    include!(concat!(env!("OUT_DIR"), "/fovea.rs"));
}

use fovea::*;
use std::ffi::CStr;

const TOKENS: usize = 8;
const DIM: usize = 64;

type Rows = [[f32; DIM]; TOKENS];

/// One sequence with one head.
fn tensor(rows: *const Rows) -> fovea_tensor {
    // SAFETY: the function only records the pointer.
    unsafe { fovea_contiguous(rows.cast(), FOVEA_F32, 1, TOKENS as i64, 1, DIM as i64) }
}

fn causal_attention(q: &Rows, k: &Rows, v: &Rows) -> Result<Rows, String> {
    let mut out: Rows = [[0.0; DIM]; TOKENS];
    let args = fovea_attention_args {
        size: std::mem::size_of::<fovea_attention_args>() as u32,
        flags: FOVEA_CAUSAL,
        q: tensor(q),
        k: tensor(k),
        v: tensor(v),
        out: tensor(std::ptr::addr_of_mut!(out)),
        ..Default::default()
    };
    // SAFETY: the tensors describe live arrays, and the message is a C string that is never null.
    unsafe {
        match fovea_attention(&args) {
            FOVEA_OK => Ok(out),
            _ => Err(CStr::from_ptr(fovea_last_error()).to_string_lossy().into()),
        }
    }
}

fn main() -> Result<(), String> {
    let ones = [[1.0; DIM]; TOKENS];
    let values = std::array::from_fn(|token| [token as f32; DIM]);
    let out = causal_attention(&ones, &ones, &values)?;
    for (token, row) in out.iter().enumerate() {
        println!("query {token}: {:.2}", row[0]);
        assert!(row.iter().all(|x| (x - token as f32 / 2.0).abs() < 1e-5));
    }
    Ok(())
}
