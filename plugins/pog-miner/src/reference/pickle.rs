//! Reads a Python pickle as inert data. A call stays a record of its name and arguments, and
//! nothing is ever looked up or run.

use anyhow::{Context, Result, bail, ensure};

const MAX_OBJECTS: usize = 1_000_000;

/// An ID is an index into [`Pickle::objects`]. Objects may refer to each other in cycles.
pub type ObjectId = usize;

#[derive(Debug)]
pub enum PickleObject<'a> {
    /// The constant is `None`, `True` or `False`.
    Constant,
    Integer(i64),
    Text(&'a str),
    Bytes(&'a [u8]),
    /// The items are those of a tuple or a list, or a dictionary's keys and values in turn.
    Items(Vec<ObjectId>),
    Global(&'a str, &'a str),
    Call {
        function: ObjectId,
        arguments: ObjectId,
        state: Option<ObjectId>,
    },
}

#[derive(Default)]
pub struct Pickle<'a> {
    rest: &'a [u8],
    pub objects: Vec<PickleObject<'a>>,
    stack: Vec<ObjectId>,
    marks: Vec<usize>,
    memo: Vec<ObjectId>,
}

impl<'a> Pickle<'a> {
    /// Returns the objects, and the ID of the outermost. The reader knows the instructions that
    /// NumPy writes under protocols 3 and 4.
    pub fn read(bytes: &'a [u8]) -> Result<(Self, ObjectId)> {
        let mut pickle = Self { rest: bytes, ..Self::default() };
        for _ in 0..MAX_OBJECTS {
            match pickle.take(1)?[0] {
                b'.' => return pickle.pop().map(|top| (pickle, top)),
                code => pickle.apply(code)?,
            }
        }
        bail!("it has over {MAX_OBJECTS} instructions")
    }

    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..count).context("it is cut short")
    }

    fn unsigned(&mut self, width: usize) -> Result<usize> {
        Ok(self.take(width)?.iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte)))
    }

    fn counted(&mut self, width: usize) -> Result<&'a [u8]> {
        let count = self.unsigned(width)?;
        self.take(count)
    }

    fn line(&mut self) -> Result<&'a str> {
        let end = self.rest.iter().position(|&byte| byte == b'\n').context("it is cut short")?;
        Ok(str::from_utf8(&self.take(end + 1)?[..end])?)
    }

    fn pop(&mut self) -> Result<ObjectId> {
        self.stack.pop().context("its stack is empty")
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<ObjectId>> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).context("its stack is empty")?))
    }

    fn pop_marked(&mut self) -> Result<Vec<ObjectId>> {
        let mark =
            self.marks.pop().filter(|mark| *mark <= self.stack.len()).context("it lacks a mark")?;
        Ok(self.stack.split_off(mark))
    }

    fn top(&self) -> Result<ObjectId> {
        self.stack.last().copied().context("its stack is empty")
    }

    fn apply(&mut self, code: u8) -> Result<()> {
        let object = match code {
            b'N' | 0x88 | 0x89 => PickleObject::Constant,
            b'K' => PickleObject::Integer(self.unsigned(1)? as i64),
            b'M' => PickleObject::Integer(self.unsigned(2)? as i64),
            b'J' => PickleObject::Integer((self.unsigned(4)? as i32).into()),
            0x8c | b'X' => PickleObject::Text(str::from_utf8(self.counted(if code == b'X' {
                4
            } else {
                1
            })?)?),
            b'C' | b'B' => PickleObject::Bytes(self.counted(if code == b'B' { 4 } else { 1 })?),
            b')' | b']' | b'}' => PickleObject::Items(Vec::new()),
            0x85..=0x87 => PickleObject::Items(self.pop_many(usize::from(code - 0x84))?),
            b't' => PickleObject::Items(self.pop_marked()?),
            b'c' => PickleObject::Global(self.line()?, self.line()?),
            0x93 => match Vec::from_iter(self.pop_many(2)?.iter().map(|&id| &self.objects[id]))[..]
            {
                [&PickleObject::Text(module), &PickleObject::Text(name)] => {
                    PickleObject::Global(module, name)
                }
                _ => bail!("it names a function by something that is no text"),
            },
            b'R' => {
                PickleObject::Call { arguments: self.pop()?, function: self.pop()?, state: None }
            }
            _ => return self.rearrange(code),
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Ok(())
    }

    /// Applies one of the instructions that make no object.
    fn rearrange(&mut self, code: u8) -> Result<()> {
        match code {
            // The protocol's version and a frame's length are skipped.
            0x80 => _ = self.take(1)?,
            0x95 => _ = self.take(8)?,
            b'(' => self.marks.push(self.stack.len()),
            0x94 => self.memo.push(self.top()?),
            b'q' | b'r' => {
                ensure!(
                    self.unsigned(if code == b'r' { 4 } else { 1 })? == self.memo.len(),
                    "its memo is out of order"
                );
                self.memo.push(self.top()?);
            }
            b'h' | b'j' => {
                let index = self.unsigned(if code == b'j' { 4 } else { 1 })?;
                self.stack.push(*self.memo.get(index).context("it recalls what it never stored")?);
            }
            b'a' | b's' | b'e' | b'u' | b'b' => {
                let added = match code {
                    b'e' | b'u' => self.pop_marked()?,
                    _ => self.pop_many(if code == b's' { 2 } else { 1 })?,
                };
                let top = self.top()?;
                match &mut self.objects[top] {
                    PickleObject::Call { state, .. } if code == b'b' => {
                        *state = added.first().copied()
                    }
                    PickleObject::Items(items) if code != b'b' => items.extend(added),
                    _ => bail!("it adds to something that holds nothing"),
                }
            }
            _ => bail!("it has the instruction {code:#04x}, which no response needs"),
        }
        Ok(())
    }
}
