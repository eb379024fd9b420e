//! The collectives that can be asked for, and the signature by which ranks check that they agree.

use std::fmt;

use crate::Span;

macro_rules! named {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($variant,)* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $text,)* }
            }

            pub fn from_name(name: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|value| value.name() == name)
            }
        }
    };
}

named! {
    /// The type of an element, by PyTorch's name for it.
    DType {
        U8 = "uint8", I8 = "int8", I16 = "int16", I32 = "int32", I64 = "int64", Bool = "bool",
        F16 = "float16", BF16 = "bfloat16", F32 = "float32", F64 = "float64",
    }
}

named! {
    ReduceOp {
        Sum = "SUM", Avg = "AVG", Product = "PRODUCT", Min = "MIN", Max = "MAX",
        And = "BAND", Or = "BOR", Xor = "BXOR",
    }
}

named! {
    Kind {
        Barrier = "barrier", AllReduce = "all_reduce", Broadcast = "broadcast",
        AllGather = "all_gather", Gather = "gather", Scatter = "scatter",
        ReduceScatter = "reduce_scatter", Vote = "the vote that ends a step or a job.run", Close = "the closing vote",
        Reduce = "reduce", AllToAll = "all_to_all", Exchange = "an exchange of reknit's own",
        Transfer = "transfer",
    }
}

impl ReduceOp {
    /// What is done inside each node, and then between them. A mean is divided once, at the end,
    /// but in float16 at the start, since a node's sum might overflow.
    pub(crate) fn in_two_stages(self, dtype: DType) -> (Self, Self) {
        match (self, dtype) {
            (Self::Avg, DType::F16) => (Self::Avg, Self::Sum),
            (Self::Avg, _) => (Self::Sum, Self::Avg),
            _ => (self, self),
        }
    }
}

impl DType {
    pub fn size(self) -> usize {
        match self {
            Self::U8 | Self::I8 | Self::Bool => 1,
            Self::I16 | Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }
}

/// One collective. Lists of spans have one span for each rank, all of one length, unless noted.
#[derive(Debug)]
pub enum Operation {
    Barrier,
    AllReduce {
        data: Span,
        dtype: DType,
        op: ReduceOp,
    },
    /// It writes over `data` on every rank, so all but the root should give a copy.
    Reduce {
        data: Span,
        dtype: DType,
        op: ReduceOp,
        root: usize,
    },
    /// The spans may be of any lengths.
    AllToAll {
        inputs: Vec<Span>,
        outputs: Vec<Span>,
        dtype: DType,
    },
    /// `parts` are any number of spans, sent as if they lay end to end.
    Broadcast {
        parts: Vec<Span>,
        dtype: DType,
        root: usize,
    },
    /// A broadcast whose bytes are checked on arrival.
    Transfer {
        parts: Vec<Span>,
        root: usize,
    },
    /// With a root, `outputs` is empty on every other rank.
    Gather {
        input: Span,
        outputs: Vec<Span>,
        dtype: DType,
        root: Option<usize>,
    },
    /// `inputs` is empty on every rank but the root.
    Scatter {
        inputs: Vec<Span>,
        output: Span,
        dtype: DType,
        root: usize,
    },
    ReduceScatter {
        inputs: Vec<Span>,
        output: Span,
        dtype: DType,
        op: ReduceOp,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Signature {
    pub kind: Kind,
    dtype: DType,
    op: ReduceOp,
    root: u32,
    pub(crate) bytes: u64,
    /// Counts the calls of its rank on the communicator, from 1. Zero for a part of a call.
    number: u64,
}

impl Signature {
    pub(crate) fn bare(kind: Kind) -> Self {
        Self { kind, dtype: DType::U8, op: ReduceOp::Sum, root: 0, bytes: 0, number: 0 }
    }

    pub(crate) fn numbered(self, number: u64) -> Self {
        Self { number, ..self }
    }

    pub(crate) fn numbers(&self, other: &Self) -> String {
        match (self.number, other.number) {
            (mine, theirs) if mine == theirs => format!("call {mine} of the group"),
            (mine, theirs) => format!("their calls {mine} and {theirs} of the group"),
        }
    }

    pub(crate) fn encode(self) -> [u64; 3] {
        let head = self.kind as u64 | (self.dtype as u64) << 8 | (self.op as u64) << 16;
        [head | u64::from(self.root) << 32, self.bytes, self.number]
    }

    pub(crate) fn decode([head, bytes, number]: [u64; 3]) -> Option<Self> {
        let field = |shift: u32| (head >> shift & 0xff) as usize;
        Some(Self {
            kind: *Kind::ALL.get(field(0))?,
            dtype: *DType::ALL.get(field(8))?,
            op: *ReduceOp::ALL.get(field(16))?,
            root: (head >> 32) as u32,
            bytes,
            number,
        })
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, dtype) = (self.kind.name(), self.dtype.name());
        let count = self.bytes / self.dtype.size() as u64;
        match self.kind {
            Kind::Barrier | Kind::Vote | Kind::Close | Kind::Exchange => f.write_str(kind),
            Kind::AllToAll => write!(f, "{kind}({dtype})"),
            Kind::Reduce => {
                write!(f, "{kind}({count} x {dtype}, {}, root {})", self.op.name(), self.root)
            }
            Kind::AllReduce | Kind::ReduceScatter => {
                write!(f, "{kind}({count} x {dtype}, {})", self.op.name())
            }
            Kind::AllGather => write!(f, "{kind}({count} x {dtype})"),
            Kind::Broadcast | Kind::Transfer | Kind::Gather | Kind::Scatter => {
                write!(f, "{kind}({count} x {dtype}, root {})", self.root)
            }
        }
    }
}

impl Operation {
    pub(crate) fn signature(&self) -> Signature {
        let sum = ReduceOp::Sum;
        let (kind, dtype, op, root, bytes) = match *self {
            Self::Barrier => return Signature::bare(Kind::Barrier),
            Self::AllReduce { data, dtype, op } => (Kind::AllReduce, dtype, op, 0, data.len()),
            Self::Reduce { data, dtype, op, root } => (Kind::Reduce, dtype, op, root, data.len()),
            Self::AllToAll { dtype, .. } => (Kind::AllToAll, dtype, sum, 0, 0),
            Self::Broadcast { ref parts, dtype, root } => {
                (Kind::Broadcast, dtype, sum, root, parts.iter().map(|part| part.len()).sum())
            }
            Self::Transfer { ref parts, root } => {
                (Kind::Transfer, DType::U8, sum, root, parts.iter().map(|part| part.len()).sum())
            }
            Self::Gather { input, dtype, root, .. } => {
                let kind = if root.is_some() { Kind::Gather } else { Kind::AllGather };
                (kind, dtype, sum, root.unwrap_or(0), input.len())
            }
            Self::Scatter { output, dtype, root, .. } => {
                (Kind::Scatter, dtype, sum, root, output.len())
            }
            Self::ReduceScatter { output, dtype, op, .. } => {
                (Kind::ReduceScatter, dtype, op, 0, output.len())
            }
        };
        Signature { kind, dtype, op, root: root as u32, bytes: bytes as u64, number: 0 }
    }

    /// Refuses what no group of this size could carry out.
    pub(crate) fn check(&self, rank: usize, size: usize) -> Result<(), String> {
        let Signature { kind, dtype, op, root, bytes, .. } = self.signature();
        let kind = kind.name();
        if root as usize >= size {
            return Err(format!("{kind} has root {root}, but the group has {size} ranks"));
        }
        let bitwise = matches!(op, ReduceOp::And | ReduceOp::Or | ReduceOp::Xor);
        if bitwise && dtype.is_float() || op == ReduceOp::Avg && dtype == DType::Bool {
            return Err(format!("{kind} cannot take the {} of {}", op.name(), dtype.name()));
        }
        let list = match self {
            Self::AllToAll { inputs, outputs, .. }
                if [inputs.len(), outputs.len()] != [size; 2] =>
            {
                let (inputs, outputs) = (inputs.len(), outputs.len());
                return Err(format!(
                    "{kind} needs {size} inputs and outputs, but got {inputs} and {outputs}"
                ));
            }
            Self::Gather { outputs, root, .. } if root.is_none_or(|root| root == rank) => outputs,
            Self::Scatter { inputs, root, .. } if *root == rank => inputs,
            Self::ReduceScatter { inputs, .. } => inputs,
            _ => return Ok(()),
        };
        if list.len() != size || list.iter().any(|span| span.len() as u64 != bytes) {
            let sizes: Vec<usize> = list.iter().map(|span| span.len() / dtype.size()).collect();
            let count = bytes as usize / dtype.size();
            return Err(format!(
                "{kind} needs {size} tensors of {count} elements, one for each rank, but got {sizes:?}"
            ));
        }
        Ok(())
    }
}
