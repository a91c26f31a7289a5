import assert from 'node:assert/strict';
import { closeSync, copyFileSync, openSync, readlinkSync, rmSync, statSync, writeSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { atExit, attempt, run, tempDir } from '../support/index.ts';

/** A small ext4 file system on a loop device, to do harm to. It goes with this process's mount namespace. */
export class Volume {
  readonly dir = tempDir('volume');
  private image = join(tempDir('image'), 'ext4');

  async create() {
    const [own, parents] = ['self', process.ppid].map((pid) => readlinkSync(`/proc/${pid}/ns/mnt`));
    assert.notEqual(own, parents, 'this scenario needs a mount namespace of its own');
    await run(['mkfs.ext4', '-q', '-b', '4096', '-m', '0', this.image, '32M']);
    await this.mount();
    return this;
  }

  /** Returns the function that frees the space. */
  fill() {
    const file = join(this.mounted, 'filler');
    const fd = openSync(file, 'w');
    for (const block of [Buffer.alloc(1 << 20), Buffer.alloc(4096)]) {
      assert.throws(() => {
        for (let count = 0; count < 1024; count++) writeSync(fd, block);
      }, /ENOSPC/);
    }
    closeSync(fd);
    return () => rmSync(file);
  }

  /** The kernel refuses `ro` while a file is open for writing. */
  remount(mode: 'ro' | 'rw') {
    return run(['mount', '-o', `remount,${mode}`, this.mounted]);
  }

  /** As after an error of the device: read-only under whoever has it open, and for good. */
  abort() {
    return attempt(['mount', '-o', 'remount,abort', this.mounted]);
  }

  /** Puts a copy in its place, with the journal replayed. */
  async repair() {
    await run(['umount', '--lazy', this.mounted]);
    copyFileSync(this.image, `${this.image}+`);
    this.image += '+';
    await this.mount();
  }

  /** Whatever has not been synced is lost, journal included. Call it once nothing has a file open here. */
  async losePower() {
    // EXT4_IOC_SHUTDOWN with EXT4_GOING_FLAGS_NOLOGFLUSH. Node.js has no ioctl, and every Debian has perl.
    const shutdown = 'open(my $dir, "<", shift) or die $!; ioctl($dir, 0x8004587D, my $flag = pack("L", 2)) or die $!';
    await run(['perl', '-e', shutdown, this.mounted]);
    await run(['umount', this.mounted]);
    await this.mount();
  }

  /** Every write hangs. Returns the function that ends that, as the death of this process does too. */
  async freeze() {
    const thaw = atExit('fsfreeze --unfreeze "$1"', this.mounted);
    await run(['fsfreeze', '--freeze', this.mounted]);
    return thaw;
  }

  private mount() {
    return run(['mount', '-o', 'loop', this.image, this.dir]);
  }

  /** Without the mount, the same commands would reach the machine's own disk. */
  private get mounted() {
    assert.notEqual(statSync(this.dir).dev, statSync(dirname(this.dir)).dev, `nothing is mounted on ${this.dir}`);
    return this.dir;
  }
}
