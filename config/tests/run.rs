//! The settings of `reknit run`, from each of their sources.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use reknit_config::{JobSecret, RunConfig, Secret, WorkerCount, run_command};
use reknit_protocol::{Action, Backend, Signal};

fn load(line: &str, variables: &[(&str, &str)], file: Option<&[u8]>) -> Result<RunConfig, String> {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("job.yaml");
    let mut words = vec!["run".to_owned()];
    if let Some(file) = file {
        std::fs::write(&path, file).unwrap();
        words.push(format!("--config={}", path.display()));
    }
    words.extend(line.split(' ').map(String::from));
    let flags = run_command().try_get_matches_from(words).map_err(|error| error.to_string())?;
    let environment = |name: &str| variables.iter().find(|v| v.0 == name).map(|v| v.1.to_owned());
    RunConfig::load(&flags, &environment)
        // Each call has a file of its own.
        .map(|config| RunConfig { file: None, ..config })
        .map_err(|error| error.to_string().replace(&format!("{}/", dir.path().display()), ""))
}

#[test]
fn a_flag_outranks_reknit_then_pet_then_the_file() {
    let variables = [("REKNIT_MAX_RESTARTS", "2"), ("PET_MAX_RESTARTS", "3")];
    let restarts = |line, variables| {
        load(line, variables, Some(b"max_restarts: 4")).unwrap().overrides.max_restarts
    };
    assert_eq!(restarts("--max-restarts 1 t.py", &variables), Some(1));
    assert_eq!(restarts("t.py", &variables), Some(2));
    assert_eq!(restarts("t.py", &variables[1..]), Some(3));
    assert_eq!(restarts("t.py", &[]), Some(4));
}

#[test]
fn flags_take_underscores_and_argparse_abbreviations() {
    for flag in [
        "--nproc-per-node=3",
        "--nproc_per_node 3",
        "--nproc 3",
        "--nproc-per-node 1 --nproc-per-node 3",
    ] {
        assert_eq!(
            load(&format!("{flag} t.py"), &[], None).unwrap().workers,
            WorkerCount::Exactly(3)
        );
    }
}

#[test]
fn everything_after_the_script_is_the_scripts() {
    let config = load("t.py -m -r 3 --n -- --help --nproc-per-node 9", &[], None).unwrap();
    assert_eq!(
        config.program.args,
        ["-m", "-r", "3", "--n", "--", "--help", "--nproc-per-node", "9"]
    );
    assert_eq!(config.workers, WorkerCount::Exactly(1));
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean =
        "on_failure: scale-in\njoin_timeout: 90s\nsignals_to_handle:\n  - SIGTERM\n  - SIGUSR1\n";
    let expected = load("t.py", &[], Some(clean.as_bytes())).unwrap();
    assert_eq!(expected.overrides.on_failure, Some(Action::ScaleIn));
    assert_eq!(expected.overrides.join_timeout, Some(Duration::from_secs(90)));
    assert_eq!(expected.signals, [Signal(15), Signal(10)]);
    let messy = "\u{feff}\r\nOn-Failure:\tSCALE_IN  \r\n\r\nJOIN_TIMEOUT: 90\r\nsignals_to_handle:\r\n - term\r\n - usr1";
    assert_eq!(load("t.py", &[], Some(messy.as_bytes())), Ok(expected));
    assert_eq!(load("t.py", &[], Some(b"# nothing yet\n")), load("t.py", &[], None));
}

#[test]
fn what_is_ambiguous_in_a_file_is_named_with_its_line() {
    let error = |bytes: &[u8]| load("t.py", &[], Some(bytes)).unwrap_err();
    let blank =
        |what| format!("job.yaml:3: this line has {what} where YAML takes only spaces; replace it");
    assert_eq!(error(b"role: a\nrules:\n\t- cause: slow\n\t  action: stop\n"), blank("a tab"));
    assert_eq!(error(b"mesh:\n  pp: 2\n\tdp: 2\n"), blank("a tab"));
    assert_eq!(
        error("role: a\nmesh:\n\u{a0}\u{a0}dp: 2\n".as_bytes()),
        blank("a non-breaking space")
    );
    let utf16: Vec<u8> = "\u{feff}role: a".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(error(&utf16).ends_with("is not UTF-8 text; save it as UTF-8"));
}

#[test]
fn values_in_a_file_stay_as_they_were_typed() {
    let file =
        b"script: t.py\nrdzv_id: 1.10\nrole: null\nargs: [3.10, 1e-4, 0x10, True, 007, null, '']";
    let config = load("--nproc-per-node=1", &[], Some(file)).unwrap();
    assert_eq!(config.program.args, ["3.10", "1e-4", "0x10", "True", "007", "null", ""]);
    assert_eq!((config.job.as_deref(), &*config.role), (Some("1.10"), "default"));
}

#[test]
fn errors_name_the_place_and_the_fix() {
    let in_file = |text: &str| load("t.py", &[], Some(text.as_bytes())).unwrap_err();
    assert_eq!(
        in_file("role: a\non_faliure: stop\n"),
        "job.yaml:2: unknown key `on_faliure`; did you mean `on_failure`?"
    );
    assert_eq!(
        in_file("on_failure: repiar"),
        "job.yaml:1: on_failure: unknown action `repiar`; did you mean `repair`?"
    );
    assert!(in_file("role: a\nROLE: b").ends_with("`role` is given twice; keep one"));
    assert_eq!(
        in_file(&"#".repeat(70_000)),
        "job.yaml: the config file may have 65536 bytes at most"
    );
    assert_eq!(
        load("t.py", &[("PET_NPROC_PER_NODE", "0")], None).unwrap_err(),
        "PET_NPROC_PER_NODE: cannot run `0` workers; give 1 to 1024, or auto, cpu, gpu or xpu"
    );
    assert_eq!(
        load("--nnodes 2 --node-rank 2 t.py", &[], None).unwrap_err(),
        "--node-rank: with --nnodes 2, give 0 to 1"
    );
}

#[test]
fn a_flag_without_meaning_is_accepted_with_one_line() {
    let config = load("--monitor-interval 5 t.py", &[], None).unwrap();
    assert_eq!(config.remarks, ["--monitor-interval has no effect here. Exits are seen at once."]);
}

#[test]
fn the_static_backend_meets_at_the_endpoint_or_else_at_the_master() {
    let meets = |line| {
        load(line, &[], None).map(|config| (config.master_addr, config.master_port)).unwrap()
    };
    assert_eq!(meets("--rdzv-endpoint [::1]:7 --master-port 8 t.py"), ("::1".into(), 7));
    assert_eq!(meets("--master-addr localhost --master-port 8 t.py"), ("localhost".into(), 8));
    assert_eq!(meets("--standalone --master-port 8 t.py"), ("127.0.0.1".into(), 0));
}

#[test]
fn nodes_meet_by_torchruns_flags() {
    let rendezvous = |line: &str| {
        let rendezvous = load(&format!("{line} t.py"), &[], None).unwrap().rendezvous.unwrap();
        let endpoints: Vec<_> = rendezvous.endpoints.iter().map(ToString::to_string).collect();
        (rendezvous.backend, rendezvous.min_nodes, endpoints.join(" "), rendezvous.https)
    };
    assert_eq!(
        rendezvous("--nnodes 1:2 --master-addr a"),
        (Backend::Static, 2, "a:29500".into(), false)
    );
    assert_eq!(
        rendezvous("--nnodes 1:2 --rdzv-backend c10d --rdzv-endpoint [::1]"),
        (Backend::Dynamic, 1, "[::1]:29400".into(), false)
    );
    assert_eq!(
        rendezvous("--nnodes 3 --rdzv-backend etcd --rdzv-endpoint https://a/,HTTPS://b:1"),
        (Backend::Etcd, 3, "a:2379 b:1".into(), true)
    );
}

#[test]
fn rdzv_conf_may_be_a_map_in_a_file() {
    let file = b"nnodes: 2\nrdzv_conf:\n  join_timeout: 7\n  is_host: false\n";
    let rendezvous = load("t.py", &[], Some(file)).unwrap().rendezvous.unwrap();
    assert_eq!((rendezvous.timeout, rendezvous.is_host), (Duration::from_secs(7), Some(false)));
}

#[test]
fn a_rendezvous_that_cannot_work_is_refused_with_the_fix() {
    for (line, fix) in [
        ("--nnodes 2 --rdzv-backend c10d", "give the same HOST:PORT on every node"),
        ("--nnodes 2 --rdzv-backend kubernetes", "--rdzv-id: the kubernetes backend needs one"),
        ("--nnodes 2 --rdzv-backend kubernetes --rdzv-id My_Run", "lower-case letters"),
        ("--kubernetes-secret gpt", "give --kubernetes too"),
        ("--pod-retries 3", "as in 0/3"),
        ("--nnodes 2 --standalone", "leave one of the two out"),
        ("--nnodes 2 --master-port 0", "a port that all nodes know"),
        ("--nnodes 2 --rdzv-backend c10d --rdzv-endpoint a,b", "only etcd"),
        ("--nnodes 2 --rdzv-conf join_timeout=soon", "join_timeout: `soon` is not a time"),
        ("--nnodes 2 --encrypt-data --insecure", "it needs a secret"),
        ("--reboot-command x --reboot-webhook http://a", "give only one"),
        ("--reboot-redfish bmc", "begin with http:// or https://"),
        ("--node-timeout 0", "at least"),
    ] {
        let error = load(&format!("{line} t.py"), &[], None).unwrap_err();
        assert!(error.contains(fix), "{line}: {error}");
    }
}

fn write(path: &Path, bytes: &[u8], mode: u32) -> String {
    std::fs::write(path, bytes).unwrap();
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(mode)).unwrap();
    path.display().to_string()
}

#[test]
fn a_secret_is_the_same_however_its_file_was_saved() {
    let dir = tempfile::tempdir().unwrap();
    let from_file = |bytes: &[u8]| {
        let path = write(&dir.path().join("secret"), bytes, 0o600);
        load(&format!("--secret-file {path} t.py"), &[], None).map(|config| config.node.secret)
    };
    let read = from_file(b"\xef\xbb\xbf0123456789abcdef\r\n\r\n").unwrap();
    assert!(matches!(&read, JobSecret::Given(Secret(text), _) if text == "0123456789abcdef"));
    assert!(from_file(b"short").unwrap_err().contains("at least 16 characters"));
    assert!(!format!("{read:?}").contains("0123"));
}

#[test]
fn a_file_of_secrets_that_others_can_read_is_refused_unless_kubernetes_has_mounted_it() {
    let dir = tempfile::tempdir().unwrap();
    let text = b"user:0123456789abcdef";
    for flag in ["secret-file", "etcd-auth-file", "webhook-auth-file"] {
        for mode in [0o644, 0o640] {
            let path = write(&dir.path().join("open"), text, mode);
            let error = load(&format!("--{flag} {path} t.py"), &[], None).unwrap_err();
            assert!(error.ends_with(&format!("run `chmod 600 {path}`")), "{error}");
        }
    }
    let key = write(&dir.path().join("key"), b"-----BEGIN PRIVATE KEY-----", 0o644);
    assert!(load(&format!("--etcd-cert {key} t.py"), &[], None).unwrap_err().contains("chmod"));

    std::fs::create_dir(dir.path().join("..2026_12_30")).unwrap();
    write(&dir.path().join("..2026_12_30/secret"), text, 0o644);
    std::os::unix::fs::symlink("..2026_12_30/secret", dir.path().join("secret")).unwrap();
    load(&format!("--secret-file {}/secret t.py", dir.path().display()), &[], None).unwrap();
}

#[test]
fn a_password_for_etcd_implies_https() {
    let dir = tempfile::tempdir().unwrap();
    let path = write(&dir.path().join("auth"), b"user:password", 0o600);
    let uses_https = |endpoint| {
        let line = format!(
            "--nnodes 2 --rdzv-backend etcd --rdzv-endpoint {endpoint} --etcd-auth-file {path} t.py"
        );
        load(&line, &[], None).unwrap().rendezvous.unwrap().https
    };
    assert_eq!(["a:2379", "http://a:2379"].map(uses_https), [true, false]);
}

#[test]
fn a_mesh_may_be_a_map_in_a_file() {
    let file = b"mesh:\n  pp: 2\n  DP: auto\n  tp: 4\nplane: Gloo\n";
    let config = load("train.py", &[], Some(file)).unwrap();
    assert_eq!(config.overrides.mesh.unwrap().to_string(), "pp=2,dp=auto,tp=4");
    assert_eq!(config.plane, "gloo");
}
