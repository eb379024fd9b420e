//! The client of the embedded store.

use std::cell::RefCell;

use reknit_network::link;
use reknit_network::peers::{Pipe, Service, Trust};
use reknit_protocol::{Address, Revision};

use super::server::{Answer, Request};
use super::{Entry, Error, PATIENCE, Store, WATCH_FOR};

pub struct EmbeddedStore {
    address: Address,
    trust: Trust,
    /// Each connection carries one request at a time.
    idle: RefCell<Vec<Pipe>>,
}

impl EmbeddedStore {
    pub fn new(address: Address, trust: Trust) -> Self {
        Self { address, trust, idle: RefCell::default() }
    }

    async fn ask(&self, request: &Request) -> Answer {
        let patience = PATIENCE
            + if matches!(request, Request::Watch(..)) { WATCH_FOR } else { Default::default() };
        let problem = match tokio::time::timeout(patience, self.exchange(request)).await {
            Ok(Ok(answer)) => return answer,
            Ok(Err(error)) if error.is_hopeless() => Error::Refused(error.to_string()),
            Ok(Err(error)) => Error::Away(error.to_string()),
            Err(_) => Error::Away("it does not answer".into()),
        };
        self.idle.borrow_mut().clear();
        Err(problem)
    }

    async fn exchange(&self, request: &Request) -> Result<Answer, link::Error> {
        let mut idle = self.idle.borrow_mut().pop();
        loop {
            let is_new = idle.is_none();
            let mut pipe = match idle.take() {
                Some(pipe) => pipe,
                None => self.trust.connect(&self.address, Service::Store).await?.into_pipe(),
            };
            let answer = async {
                link::write(&mut pipe, request).await?;
                link::read(&mut pipe).await
            };
            match answer.await {
                // The store closes a connection that has lain idle.
                Err(_) if !is_new => {}
                answer => return answer.inspect(|_| self.idle.borrow_mut().push(pipe)),
            }
        }
    }
}

impl Store for EmbeddedStore {
    async fn get(&self, key: &str) -> Result<Option<Entry>, Error> {
        self.ask(&Request::Get(key.into())).await
    }

    async fn watch(&self, key: &str, known: Option<Revision>) -> Result<Option<Revision>, Error> {
        Ok(self.ask(&Request::Watch(key.into(), known)).await?.map(|entry| entry.revision))
    }

    async fn compare_and_swap(
        &self,
        key: &str,
        expected: Option<Revision>,
        value: &[u8],
    ) -> Result<Revision, Error> {
        Self::check_size(value)?;
        let written = self.ask(&Request::Swap(key.into(), expected, value.to_vec())).await?;
        written.map(|entry| entry.revision).ok_or_else(|| Error::Away("it gave no revision".into()))
    }
}
