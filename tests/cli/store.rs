//! `leveret store`.

use std::fs;

use crate::process::{Broker, leveret, run, serve};

#[test]
fn damage_stops_a_start_and_a_salvage_keeps_the_other_messages() {
    let folder = tempfile::tempdir().unwrap();
    let store = |line: &str| run(leveret(&format!("store {line}")).current_dir(&folder), b"");
    let serve_on = |name: &str| serve(&format!("--data-dir {}", folder.path().join(name).display()));
    let broker = Broker::start(&mut serve_on("data"));
    broker.feed("publish jobs --declare", "first\nthe one to damage\nlast\n").ok();
    store("check data").fails(1, "data");
    broker.stop();
    let report = store("check data --json").json();
    assert!(report["sound"] == true && report["messages"] == 3, "{report}");

    for file in folder.path().join("data").read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if file.metadata().unwrap().len() < 8 << 20
            && let mut bytes = fs::read(&file).unwrap()
            && let Some(at) = bytes.windows(9).position(|bytes| bytes == b"to damage")
        {
            bytes[at] ^= 1;
            fs::write(file, bytes).unwrap();
        }
    }

    run(&mut serve_on("data"), b"").fails(1, "leveret store");
    assert!(store("check data").fails(1, "run `leveret store salvage data NEWDIR`").contains("fault: "));
    assert_eq!(store("salvage data copy --json").json()["messages_copied"], 2);
    store("salvage data copy").fails(1, "not empty");
    assert_eq!(Broker::start(&mut serve_on("copy")).run("consume jobs -n 2").ok(), "first\nlast\n");
}
