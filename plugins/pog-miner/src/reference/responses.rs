//! Reads and writes `responses_gpu_N.npy`, and writes the header of the protocol's other NPY files.

use anyhow::{Context, Result, bail, ensure};
use rigboot_formats::text::printable;
use rigboot_formats::{Hash, Hex};

use super::pickle::{ObjectId, Pickle, PickleObject};

pub const MAX_BYTES: usize = 64 << 20;
const MAX_CELLS: usize = 1024;
const MAX_PATH: usize = 64;
const MAGIC: &[u8] = b"\x93NUMPY\x01\x00";

/// The opening of one cell.
#[derive(Clone, Debug, PartialEq)]
pub struct Response {
    pub cell: (usize, usize),
    /// The row's values are little-endian `f32`.
    pub row: Vec<u8>,
    pub path: Vec<Hash>,
}

/// Returns the header byte for byte as NumPy writes it. `shape` is a Python tuple. With the sizes
/// of this protocol, the header is always 128 bytes.
pub fn npy_header(kind: &str, shape: &str) -> Vec<u8> {
    let fields = format!("{{'descr': '{kind}', 'fortran_order': False, 'shape': {shape}, }}");
    [MAGIC, &118_u16.to_le_bytes(), format!("{fields:<117}\n").as_bytes()].concat()
}

fn counted(code: u8, bytes: &[u8]) -> Vec<u8> {
    [&[code][..], &(bytes.len() as u32).to_le_bytes(), bytes].concat()
}

fn integer(number: usize) -> Vec<u8> {
    [&b"J"[..], &(number as u32).to_le_bytes()].concat()
}

fn list(items: impl Iterator<Item = Vec<u8>>) -> Vec<u8> {
    [b"](".to_vec(), items.flatten().collect(), b"e".to_vec()].concat()
}

/// Returns the pickle of an array. `order` and `flags` are those of NumPy's type `kind`.
fn array(shape: &[u8], (kind, order, flags): (&str, &str, usize), contents: &[u8]) -> Vec<u8> {
    let [kind, order] = [kind, order].map(|text| counted(b'X', text.as_bytes()));
    let empty = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85C\x01b\x87R";
    let sizes = b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xff";
    let parts: [&[u8]; 13] = [
        empty,
        b"(K\x01",
        shape,
        b"cnumpy\ndtype\n",
        &kind,
        b"\x89\x88\x87R(K\x03",
        &order,
        sizes,
        &integer(flags),
        b"tb",
        b"\x89",
        contents,
        b"tb",
    ];
    parts.concat()
}

/// Hashes are plain bytes here, and so keep the zeros that NumPy's `S32` would drop.
pub fn write(responses: &[Response]) -> Vec<u8> {
    let row = |response: &Response| {
        array(
            &[integer(response.row.len() / 4), vec![0x85]].concat(),
            ("f4", "<", 0),
            &counted(b'B', &response.row),
        )
    };
    let path = |response: &Response| list(response.path.iter().map(|hash| counted(b'B', &hash.0)));
    let cell = |response: &Response| {
        [integer(response.cell.0), integer(response.cell.1), vec![0x86]].concat()
    };
    let entry = |key: &str, value: &dyn Fn(&Response) -> Vec<u8>| {
        [counted(b'X', key.as_bytes()), list(responses.iter().map(value))].concat()
    };
    let dictionary = [
        b"}(".to_vec(),
        entry("rows", &row),
        entry("proofs", &path),
        entry("indices", &cell),
        b"u".to_vec(),
    ]
    .concat();
    let whole = array(b")", ("O8", "|", 63), &list(std::iter::once(dictionary)));
    [npy_header("|O", "()"), b"\x80\x03".to_vec(), whole, b".".to_vec()].concat()
}

/// Accepts only the structure that the protocol writes.
pub fn read(file: &[u8]) -> Result<Vec<Response>> {
    ensure!(file.len() <= MAX_BYTES, "it is over {MAX_BYTES} bytes");
    let (length, rest) = file
        .strip_prefix(MAGIC)
        .and_then(<[u8]>::split_first_chunk)
        .context("it is no NPY 1.0 file")?;
    let (pickle, top) =
        Pickle::read(rest.get(u16::from_le_bytes(*length).into()..).context("it is cut short")?)?;
    for object in &pickle.objects {
        if let PickleObject::Global(module, name) = object {
            let inner = ["numpy.core.multiarray", "numpy._core.multiarray"].contains(module)
                && ["_reconstruct", "scalar"].contains(name);
            ensure!(
                inner || (*module == "numpy" && ["ndarray", "dtype"].contains(name)),
                "it would call {}",
                printable(&format!("{module}.{name}"), 80)
            );
        }
    }
    let &[dictionary] = pickle.items(pickle.array_contents(top, "O8")?)? else {
        bail!("it holds several objects")
    };
    let column = |key: &str| {
        let mut entries = pickle.items(dictionary)?.as_chunks().0.iter();
        let [_, value] = entries
            .find(|[name, _]| pickle.is_text(*name, key))
            .with_context(|| format!("it lacks {key}"))?;
        pickle.items(*value)
    };
    let rows = column("rows")?;
    let paths = column("proofs")?;
    let cells = column("indices")?;
    ensure!(
        rows.len() <= MAX_CELLS && paths.len() == rows.len() && cells.len() == rows.len(),
        "its lists differ in length, or are too long"
    );
    // A pickle can name one large row many times.
    let mut room = file.len();
    let response = |((&row, &path), &cell): ((&ObjectId, &ObjectId), &ObjectId)| {
        let row = pickle.bytes(pickle.array_contents(row, "f4")?)?;
        let path = pickle.items(path)?;
        room = room.checked_sub(row.len()).context("it repeats its rows")?;
        ensure!(path.len() <= MAX_PATH, "a path is too long");
        let &[i, j] = pickle.items(cell)? else { bail!("an index is no pair") };
        let path = path.iter().map(|&hash| pickle.hash(hash)).collect::<Result<_>>()?;
        Ok(Response { cell: (pickle.index(i)?, pickle.index(j)?), row: row.to_vec(), path })
    };
    rows.iter().zip(paths).zip(cells).map(response).collect()
}

impl Pickle<'_> {
    fn items(&self, id: ObjectId) -> Result<&[ObjectId]> {
        if let PickleObject::Items(items) = &self.objects[id] {
            Ok(items)
        } else {
            bail!("a list is missing")
        }
    }

    fn bytes(&self, id: ObjectId) -> Result<&[u8]> {
        if let PickleObject::Bytes(bytes) = self.objects[id] {
            Ok(bytes)
        } else {
            bail!("bytes are missing")
        }
    }

    fn index(&self, id: ObjectId) -> Result<usize> {
        if let PickleObject::Integer(number) = self.objects[id] {
            Ok(number.try_into()?)
        } else {
            bail!("a number is missing")
        }
    }

    fn is_text(&self, id: ObjectId, wanted: &str) -> bool {
        matches!(self.objects[id], PickleObject::Text(text) if text == wanted)
    }

    /// Returns the arguments and the state of a call to the function `wanted`.
    fn call(&self, id: ObjectId, wanted: &str) -> Result<(&[ObjectId], &[ObjectId])> {
        let is_wanted = |function: ObjectId| matches!(self.objects[function], PickleObject::Global(_, name) if name == wanted);
        match self.objects[id] {
            PickleObject::Call { function, arguments, state } if is_wanted(function) => {
                let arguments = self.items(arguments)?;
                let state = state.map(|state| self.items(state)).transpose()?;
                Ok((arguments, state.unwrap_or_default()))
            }
            _ => bail!("it has something else in the place of NumPy's {wanted}"),
        }
    }

    fn array_contents(&self, id: ObjectId, kind: &str) -> Result<ObjectId> {
        let (_, &[_, _, element, _, contents]) = self.call(id, "_reconstruct")? else {
            bail!("an array is malformed")
        };
        let is_kind =
            self.call(element, "dtype")?.0.first().is_some_and(|&name| self.is_text(name, kind));
        ensure!(is_kind, "an array is not of type {kind}");
        Ok(contents)
    }

    /// NumPy drops a hash's last bytes where they are zero.
    fn hash(&self, id: ObjectId) -> Result<Hash> {
        let scalar = self.call(id, "scalar").ok().and_then(|(arguments, _)| arguments.get(1));
        let bytes = self.bytes(*scalar.unwrap_or(&id))?;
        let mut hash = Hex([0; 32]);
        hash.0.get_mut(..bytes.len()).context("a hash is too long")?.copy_from_slice(bytes);
        Ok(hash)
    }
}
