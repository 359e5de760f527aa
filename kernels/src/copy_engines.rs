//! Reading and writing GPU memory through the copy engines, which work while kernels hold every SM.
//!
//! The driver sends a short upload through the compute channel, where it waits for a time slice or
//! behind a kernel that cannot start. Two observed behaviours of the driver avoid that: a 2D copy
//! of two rows uses a copy engine, and a stream memory operation uses the channel that its stream
//! used last. Neither is guaranteed, so [`CopyEngines::new`] tests them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::sys::{
    CUDA_MEMCPY2D, CUmemorytype, CUstreamBatchMemOpParams, CUstreamBatchMemOpType,
};

use crate::driver::{Error, Result, cuda};
use crate::{Context, Stream};

/// The size of the GPU memory and of the pinned memory that [`CopyEngines`] has for its own use.
pub const SCRATCH_BYTES: usize = 64;
/// The driver takes fewer than 256 memory operations in a call.
const WORDS_PER_CALL: usize = 255;
/// An upload that is faster than this has not waited for a time slice, which is longer.
const MAX_PROMPT_UPLOAD: Duration = Duration::from_millis(1);
/// An upload that takes this long is assumed to be waiting for the application's kernels.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(2);

/// One thread's use of the copy engines. Uploads take effect in order, and so do downloads.
pub struct CopyEngines {
    up: Stream,
    down: Stream,
    /// Writes of words that have not been submitted yet. They come after everything that is queued
    /// on `up`.
    words: Vec<CUstreamBatchMemOpParams>,
    gpu_scratch: u64,
    pinned_scratch: u64,
    are_prompt: bool,
    context: Arc<Context>,
}

impl CopyEngines {
    /// Fails if the driver's copies do not arrive.
    ///
    /// # Safety
    /// The two addresses must each point to [`SCRATCH_BYTES`] that are aligned, and outlive the result.
    pub unsafe fn new(
        context: &Arc<Context>,
        gpu_scratch: u64,
        pinned_scratch: u64,
    ) -> Result<Self> {
        let mut engines = Self {
            up: Stream::new(context)?,
            down: Stream::new(context)?,
            words: Vec::with_capacity(WORDS_PER_CALL),
            gpu_scratch,
            pinned_scratch,
            are_prompt: false,
            context: context.clone(),
        };
        for attempt in 1..=8 {
            if engines.time_uploads(attempt)? < MAX_PROMPT_UPLOAD {
                engines.are_prompt = true;
                break;
            }
        }
        Ok(engines)
    }

    /// Whether uploads arrive without waiting for a time slice.
    pub fn are_prompt(&self) -> bool {
        self.are_prompt
    }

    /// Uploads two rows and then a word, and checks that they have arrived.
    fn time_uploads(&mut self, value: u64) -> Result<Duration> {
        let gpu = self.gpu_scratch;
        let pinned = self.pinned_scratch;
        let start = Instant::now();
        // SAFETY: all of this stays within the scratch memory.
        unsafe {
            (pinned as *mut [u64; 6]).write_volatile([value, value, value, 0, 0, 0]);
            for (offset, length) in [(0, 16), (16, 8)] {
                self.upload(pinned + offset, gpu + offset, length)?;
                self.send_words()?;
                while !self.up.is_idle()? {
                    if start.elapsed() > UPLOAD_TIMEOUT {
                        return Err(Error::Unsupported(
                            "uploads wait for running kernels".to_owned(),
                        ));
                    }
                    std::thread::yield_now();
                }
            }
            let time = start.elapsed();
            self.download(gpu, pinned + 24, 24)?;
            self.finish_downloads()?;
            if (pinned as *const [u64; 6]).read_volatile() != [value; 6] {
                return Err(Error::Unsupported("an upload has not arrived".to_owned()));
            }
            Ok(time)
        }
    }

    /// Starts a copy from GPU memory to pinned memory.
    ///
    /// # Safety
    /// Both ranges must stay valid until [`CopyEngines::finish_downloads`] returns.
    pub unsafe fn download(&mut self, source: u64, target: u64, length: u64) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.copy(&self.down, source, target, length) }
    }

    /// Waits for the downloads.
    pub fn finish_downloads(&mut self) -> Result<()> {
        self.down.finish(|| Ok(()))
    }

    /// Starts a copy from pinned memory to GPU memory, which writes each aligned word of 4 or 8 bytes
    /// whole and once.
    ///
    /// # Safety
    /// Both ranges must stay valid, and the source unchanged, until [`CopyEngines::finish_uploads`] returns.
    pub unsafe fn upload(&mut self, source: u64, target: u64, length: u64) -> Result<()> {
        let mut at = 0;
        while at < length {
            let from = source + at;
            let to = target + at;
            let piece = Piece::at(target + at, length - at);
            // SAFETY: the piece lies in the caller's ranges.
            unsafe {
                match piece {
                    Piece::Rows { width, height } => self.upload_rows(from, to, width, height)?,
                    Piece::Word => self.write(to, (from as *const u64).read_unaligned())?,
                    Piece::HalfWord => self.write_u32(to, (from as *const u32).read_unaligned())?,
                    Piece::Byte => {
                        self.send_words()?;
                        self.copy(&self.up, from, to, 1)?;
                        // This dummy 2D copy moves the stream from the compute channel back to a
                        // copy engine.
                        self.upload_rows(self.pinned_scratch, self.gpu_scratch, 8, 2)?;
                    }
                }
            }
            at += piece.length();
        }
        Ok(())
    }

    /// Starts a copy of the first `width` bytes of `count` slots, which are `stride` bytes apart in both pinned
    /// and GPU memory.
    ///
    /// # Safety
    /// As for [`CopyEngines::upload`], with `count * stride` bytes.
    pub unsafe fn upload_slots(
        &mut self,
        source: u64,
        target: u64,
        width: u64,
        stride: u64,
        count: u64,
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            match count {
                0 => Ok(()),
                // One row would take the compute channel.
                1 => self.upload(source, target, width),
                _ => self.upload_pitched(source, target, width, stride, count),
            }
        }
    }

    /// Writes a word of GPU memory, after the uploads before it.
    ///
    /// # Safety
    /// `target` must be aligned, and stay valid until [`CopyEngines::finish_uploads`] returns.
    pub unsafe fn write(&mut self, target: u64, value: u64) -> Result<()> {
        self.push_word(CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WRITE_VALUE_64, target, value)
    }

    /// Like [`CopyEngines::write`], for a word of 4 bytes.
    ///
    /// # Safety
    /// As for [`CopyEngines::write`].
    pub unsafe fn write_u32(&mut self, target: u64, value: u32) -> Result<()> {
        self.push_word(
            CUstreamBatchMemOpType::CU_STREAM_MEM_OP_WRITE_VALUE_32,
            target,
            value.into(),
        )
    }

    /// Submits the pending writes of words to the driver.
    pub fn send_words(&mut self) -> Result<()> {
        if self.words.is_empty() {
            return Ok(());
        }
        let stream = self.up.raw().raw();
        let count = self.words.len();
        let list = self.words.as_mut_ptr();
        // SAFETY: the driver copies the list, and those who filled it vouch for its addresses.
        let sent = self
            .context
            .enter(|| unsafe { cuda!(cuStreamBatchMemOp_v2(stream, count as u32, list, 0)) });
        self.words.clear();
        sent
    }

    /// Waits for the uploads and writes.
    pub fn finish_uploads(&mut self) -> Result<()> {
        self.send_words()?;
        self.up.finish(|| Ok(()))
    }

    fn push_word(
        &mut self,
        operation: CUstreamBatchMemOpType,
        target: u64,
        value: u64,
    ) -> Result<()> {
        if self.words.len() == WORDS_PER_CALL {
            self.send_words()?;
        }
        let mut word = CUstreamBatchMemOpParams { pad: [0; _] };
        word.writeValue.operation = operation;
        word.writeValue.address = target;
        word.writeValue.__bindgen_anon_1.value64 = value;
        self.words.push(word);
        Ok(())
    }

    /// # Safety
    /// Both ranges must be valid until the stream has passed the copy.
    unsafe fn copy(&self, stream: &Stream, source: u64, target: u64, length: u64) -> Result<()> {
        let stream = stream.raw().raw();
        let length = length as usize;
        // SAFETY: passed on to the caller.
        self.context.enter(|| unsafe { cuda!(cuMemcpyAsync(target, source, length, stream)) })
    }

    /// # Safety
    /// As for [`CopyEngines::upload`], with `width * height` bytes.
    unsafe fn upload_rows(
        &mut self,
        source: u64,
        target: u64,
        width: u64,
        height: u64,
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.upload_pitched(source, target, width, width, height) }
    }

    /// # Safety
    /// As for [`CopyEngines::upload`], with `pitch * height` bytes.
    unsafe fn upload_pitched(
        &mut self,
        source: u64,
        target: u64,
        width: u64,
        pitch: u64,
        height: u64,
    ) -> Result<()> {
        self.send_words()?;
        let rows = CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            srcHost: std::ptr::null(),
            srcDevice: source,
            srcArray: std::ptr::null_mut(),
            srcPitch: pitch as usize,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            dstHost: std::ptr::null_mut(),
            dstDevice: target,
            dstArray: std::ptr::null_mut(),
            dstPitch: pitch as usize,
            WidthInBytes: width as usize,
            Height: height as usize,
        };
        // SAFETY: passed on to the caller.
        self.context.enter(|| unsafe { cuda!(cuMemcpy2DAsync_v2(&rows, self.up.raw().raw())) })
    }
}

/// A part of an upload that one operation of the driver writes. The rows of a 2D copy arrive
/// separately, so a row never ends inside an aligned word that the upload covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Piece {
    Rows {
        width: u64,
        height: u64,
    },
    Word,
    HalfWord,
    /// A lone byte cannot be two rows, so it takes the compute channel.
    Byte,
}

impl Piece {
    /// The first piece of `length` bytes at `target`.
    fn at(target: u64, length: u64) -> Self {
        match (target % 8, length) {
            (0, 16..) => Self::Rows { width: length / 16 * 8, height: 2 },
            (0, 8..) => Self::Word,
            (0 | 4, 4..) => Self::HalfWord,
            _ => match length.min(4 - target % 4) {
                1 => Self::Byte,
                bytes => Self::Rows { width: 1, height: bytes },
            },
        }
    }

    fn length(self) -> u64 {
        match self {
            Self::Rows { width, height } => width * height,
            Self::Word => 8,
            Self::HalfWord => 4,
            Self::Byte => 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_row_or_piece_ends_within_a_word_that_the_upload_covers() {
        for (start, length) in (0..16).flat_map(|start| (1..80).map(move |length| (start, length)))
        {
            let (end, mut cuts, mut at) = (start + length, Vec::new(), start);
            while at < end {
                let piece = Piece::at(at, end - at);
                if let Piece::Rows { width, height } = piece {
                    assert!(height >= 2);
                    cuts.extend((1..height).map(|row| at + row * width));
                }
                at += piece.length();
                cuts.push(at);
            }
            assert_eq!(at, end);
            for (cut, size) in cuts.into_iter().flat_map(|cut| [(cut, 4), (cut, 8)]) {
                let word = cut - cut % size;
                let is_covered = start <= word && word + size <= end;
                assert!(word == cut || !is_covered, "{length} bytes at {start} are cut at {cut}");
            }
        }
    }
}
