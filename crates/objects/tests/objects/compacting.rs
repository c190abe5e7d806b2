//! Writes go on while a bucket is compacted.

use std::{cell::Cell, collections::BTreeMap};

use sealstore_tests::data::random;

use super::*;

const PART_BYTES: usize = 200_000;

#[tokio::test]
async fn what_is_written_during_a_compaction_is_kept_and_counts_once() {
    for site in both_modes() {
        let running = site.start().await;
        let client = running.tenant("db").await;
        let (buckets, mut expected) = (with_bucket(&client).await, BTreeMap::new());
        for number in 0..8 {
            let (key, bytes) = (format!("old{number}"), random(number, 1000));
            put(&buckets, &key, &bytes).await;
            expected.insert(key, bytes);
        }
        let (bucket, big) = (buckets.open("b").await.unwrap(), random(99, 2 * PART_BYTES));
        let upload = bucket.begin_upload("big", tagged("")).await.unwrap();
        let mut parts = Vec::new();
        for (number, bytes) in (1..).zip(big.chunks(PART_BYTES)) {
            let part = content(&bucket, bytes).await.unwrap();
            parts.push(bucket.put_part(&upload, number, part, tagged("p")).await.unwrap());
        }
        expected.insert("big".into(), big);
        delete(&buckets, "old0").await;
        expected.remove("old0");

        let journal = async || {
            sealstore_client::Journals::new(client.clone()).list().await.unwrap().remove(0)
        };
        let (before, has_ended) = (journal().await, Cell::new(false));
        let compact = async { has_ended.set(buckets.compact("b").await.unwrap()) };
        let write = async {
            bucket
                .complete_upload(&upload, &parts, tagged("all"), Condition::Always)
                .await
                .unwrap();
            for number in (1..).take_while(|_| !has_ended.get()) {
                let (key, bytes) = (format!("new{}", number % 3), random(100 + number, 1000));
                put(&buckets, &key, &bytes).await;
                delete(&buckets, &format!("old{number}")).await;
                expected.remove(&format!("old{number}"));
                expected.insert(key, bytes);
            }
        };
        tokio::join!(compact, write);

        let after = journal().await;
        assert!(after.id != before.id && after.size < 3 * PART_BYTES as u64, "{}", after.size);
        for buckets in [buckets, gateway(&client)] {
            assert!(keys(&buckets).await.iter().eq(expected.keys()));
            for (key, bytes) in &expected {
                assert!(get(&buckets, key).await.unwrap() == *bytes, "{key}");
            }
        }
    }
}

#[tokio::test]
async fn an_upload_can_go_on_copying_from_a_journal_that_has_grown() {
    for site in both_modes() {
        let running = site.start().await;
        let client = running.tenant("db").await;
        let buckets = with_bucket(&client).await;
        put(&buckets, "first", &random(1, PART_BYTES)).await;
        let mut journals = sealstore_client::Journals::new(client.clone());
        let mut writer = sealstore_client::JournalWriter::open(&client).await.unwrap();
        let mut copied = 0;
        for key in ["second", "third"] {
            let journal = journals.list().await.unwrap().remove(0);
            writer.catch_up_with(&journal).await.unwrap();
            writer.upload().copy(journal.id, copied..journal.size).await.unwrap();
            copied = journal.size;
            put(&buckets, key, &random(copied, PART_BYTES)).await;
        }
        let journal = journals.list().await.unwrap().remove(0);
        writer.catch_up_with(&journal).await.unwrap();
        writer.upload().copy(journal.id, copied..journal.size).await.unwrap();
        writer.replace(&journal).await.unwrap();
        let buckets = gateway(&client);
        assert!(get(&buckets, "first").await.unwrap() == random(1, PART_BYTES));
        assert!(get(&buckets, "third").await.unwrap() == random(copied, PART_BYTES));
    }
}
