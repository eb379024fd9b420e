//! YAML as a tree of text as it was typed, in which any key can be traced back to its line.

use std::fmt;
use std::marker::PhantomData;

use serde::de::{
    self, Deserialize, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor,
};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Tree {
    /// Empty for a key whose value is null.
    Text(String),
    List(Vec<Tree>),
    Map(Vec<(String, Tree)>),
}

impl Tree {
    /// The parser gives a scalar's own text only if it is asked for text, so a first pass finds out
    /// where the scalars are. Else `3.10` would become `3.1`.
    pub(crate) fn parse(yaml: &str) -> Result<Self, serde_yaml::Error> {
        let shape: Self = serde_yaml::from_str(yaml)?;
        Typed { shape: &shape, is_item: false }
            .deserialize(serde_yaml::Deserializer::from_str(yaml))
    }

    pub(crate) fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

struct Builder;

macro_rules! scalars {
    ($($visit:ident $type:ty),*) => {$(
        fn $visit<E>(self, value: $type) -> Result<Tree, E> {
            Ok(Tree::Text(value.to_string()))
        }
    )*};
}

impl<'de> Visitor<'de> for Builder {
    type Value = Tree;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value; put one that begins with `!` in quotes")
    }

    scalars!(visit_bool bool, visit_i64 i64, visit_u64 u64, visit_i128 i128, visit_u128 u128, visit_f64 f64, visit_str &str);

    fn visit_unit<E>(self) -> Result<Tree, E> {
        Ok(Tree::Text(String::new()))
    }

    fn visit_none<E>(self) -> Result<Tree, E> {
        Ok(Tree::Text(String::new()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Tree, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Tree::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Tree, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose())
            .collect::<Result<_, _>>()
            .map(Tree::Map)
    }
}

impl<'de> Deserialize<'de> for Tree {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Builder)
    }
}

#[derive(Clone, Copy)]
struct Typed<'a> {
    shape: &'a Tree,
    /// In a list, even `null` is a word.
    is_item: bool,
}

impl<'de> DeserializeSeed<'de> for Typed<'_> {
    type Value = Tree;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Tree, D::Error> {
        match self.shape {
            Tree::Text(text) if text.is_empty() && !self.is_item => Tree::deserialize(deserializer),
            Tree::Text(_) => String::deserialize(deserializer).map(Tree::Text),
            Tree::List(_) | Tree::Map(_) => deserializer.deserialize_any(self),
        }
    }
}

impl<'de> Visitor<'de> for Typed<'_> {
    type Value = Tree;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("what the first pass has found")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Tree, A::Error> {
        let shapes = if let Tree::List(shapes) = self.shape { &shapes[..] } else { &[] };
        let item = |shape| items.next_element_seed(Typed { shape, is_item: true }).transpose();
        shapes.iter().map_while(item).collect::<Result<_, _>>().map(Tree::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Tree, A::Error> {
        let shapes = if let Tree::Map(shapes) = self.shape { &shapes[..] } else { &[] };
        let typed = shapes.iter().map(|(_, shape)| Typed { shape, is_item: false });
        let entry = |value| entries.next_entry_seed(PhantomData::<String>, value).transpose();
        typed.map_while(entry).collect::<Result<_, _>>().map(Tree::Map)
    }
}

/// The line of the key or the item that `path` leads to, by position at each depth.
///
/// The parser tells of lines only in its errors, so this reads up to there and makes one.
pub(crate) fn line_of(yaml: &str, path: &[usize]) -> Option<usize> {
    let error = Seeker(path).deserialize(serde_yaml::Deserializer::from_str(yaml)).err()?;
    Some(error.location()?.line())
}

struct Seeker<'a>(&'a [usize]);

impl<'de> DeserializeSeed<'de> for Seeker<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Seeker<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("nothing")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let (&position, rest) = self.0.split_first().ok_or_else(|| de::Error::custom("here"))?;
        (0..position).try_for_each(|_| items.next_element::<IgnoredAny>().map(drop))?;
        items.next_element_seed(Seeker(rest)).map(drop)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let (&position, rest) = self.0.split_first().ok_or_else(|| de::Error::custom("here"))?;
        (0..position).try_for_each(|_| entries.next_entry::<IgnoredAny, IgnoredAny>().map(drop))?;
        if rest.is_empty() {
            return entries.next_key_seed(Seeker(rest)).map(drop);
        }
        entries.next_key::<IgnoredAny>()?;
        entries.next_value_seed(Seeker(rest))
    }
}
