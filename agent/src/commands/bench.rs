//! `reknit bench`: finds this node's place among the hosts, runs the benchmark, and prints it.

use std::collections::BTreeMap;

use clap::ArgMatches;
use reknit_base::error::{Doing, Error};
use reknit_config::{BenchConfig, Host};
use reknit_network::peers::Trust;
use reknit_node::bench::rendezvous::Rendezvous;
use reknit_node::bench::{Bench, Row, agents, table};
use reknit_node::operator::Operator;
use reknit_protocol::{Address, NodeId};
use tokio::net::{TcpListener, UdpSocket};

pub fn run(flags: &ArgMatches) -> Result<u8, Error> {
    let config = BenchConfig::load(flags, &super::variable)?;
    reknit_base::runtime::raise_file_limit();
    super::block_on(measure(config))
}

async fn measure(mut config: BenchConfig) -> Result<u8, Error> {
    let job = match config.agents.take() {
        Some(job) => {
            let operator = Operator::find(job.as_deref()).await?;
            let nodes = nodes_of(&operator, &config.hosts).await?;
            config.hosts.resize(nodes.len(), Host { name: String::new(), ranks: None });
            Some((operator, nodes))
        }
        None => None,
    };
    let mut nodes: Vec<u32> =
        config.hosts.iter().map(|host| host.ranks.unwrap_or(config.ranks)).collect();
    nodes.resize(nodes.len().max(1), config.ranks);
    let meets = job.is_none() && nodes.len() > 1;
    let node = if meets { own_place(&config).await? } else { 0 };
    let bench = Bench { series: config.series.clone(), nodes, node, timeout: config.timeout };

    let mut rows: Vec<Row> = Vec::new();
    let mut on_row = async |row: Row| {
        if !config.json {
            let is_first = rows.last().is_none_or(|last| last.test != row.test);
            let heading = if is_first { table::heading(&bench, row.test) } else { String::new() };
            super::print(&(heading + &table::line(&bench, &row)));
        }
        rows.push(row);
    };
    if let Some((operator, nodes)) = &job {
        bench.check_root().map_err(Error::WrongCall)?;
        agents::run(operator, nodes, &bench, config.encrypt_data, &mut on_row).await?;
    } else {
        bench.check().map_err(Error::WrongCall)?;
        let ran = match meets {
            true => rendezvous(&config, node).await?.run(&bench, &mut on_row).await,
            false => bench.run(BTreeMap::new(), &mut on_row).await,
        };
        ran.map_err(Error::Failed)?;
    }
    if config.json {
        super::print(&format!("{}\n", table::json(&bench, &rows)));
    }
    match rows.iter().filter_map(|row| row.wrong).fold(0, u64::saturating_add) {
        0 => Ok(0),
        wrong => Err(Error::Failed(format!(
            "{wrong} elements were wrong; `reknit check --nnodes` finds a node or a link that is at fault"
        ))),
    }
}

/// The job's nodes that `hosts` name, or with none, all that have seats.
async fn nodes_of(operator: &Operator, hosts: &[Host]) -> Result<Vec<NodeId>, Error> {
    let cluster_status = operator.status().await?.cluster_status;
    let cluster_status = cluster_status
        .ok_or_else(|| Error::Failed("the job has no leader at present; try again".into()))?;
    let seated: Vec<_> = cluster_status
        .nodes
        .into_iter()
        .filter(|it| !it.seats.is_empty())
        .map(|it| it.node)
        .collect();
    let find = |host: &Host| {
        let found = seated.iter().find(|node| node.as_str().to_lowercase() == host.name);
        let unknown =
            || format!("--file: {} is no node with seats; `reknit status` lists them", host.name);
        found.cloned().ok_or_else(|| Error::WrongCall(unknown()))
    };
    if hosts.is_empty() { Ok(seated) } else { hosts.iter().map(find).collect() }
}

async fn own_place(config: &BenchConfig) -> Result<usize, Error> {
    if let Some(given) = config.node_rank {
        return Ok(given as usize);
    }
    let mut own = Vec::new();
    for (at, host) in config.hosts.iter().enumerate() {
        own.extend(UdpSocket::bind((host.name.as_str(), 0)).await.ok().map(|_| at));
    }
    let [at] = own[..] else {
        let how_many =
            if own.is_empty() { "none of its hosts is" } else { "several of its hosts are" };
        return Err(Error::WrongCall(format!(
            "--file: {how_many} this machine; give --host-index"
        )));
    };
    Ok(at)
}

async fn rendezvous(config: &BenchConfig, node: usize) -> Result<Rendezvous, Error> {
    let address = |host: &Host| Address { host: host.name.clone(), port: config.port };
    let addresses: Vec<_> = config.hosts.iter().map(address).collect();
    let Address { host, port } = &addresses[node];
    let listener = TcpListener::bind((host.as_str(), *port)).await;
    let listener =
        listener.doing(format!("listen at port {port} of {host} (--port gives another)"))?;
    if listener.local_addr().is_ok_and(|own| own.ip().is_loopback())
        && host.parse::<std::net::IpAddr>().is_err()
    {
        reknit_base::console::write_now(&format!(
            "warning: here {host} means loopback, which no other machine reaches; put its address in --file"
        ));
    }
    Ok(Rendezvous {
        listener,
        addresses,
        trust: Trust::new(&config.secret, |line| reknit_base::console::write_now(&line))?,
        encrypt: config.encrypt_data,
    })
}
