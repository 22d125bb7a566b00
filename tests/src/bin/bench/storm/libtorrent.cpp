// One libtorrent peer: `libtorrent CONTENTS SAVE_DIRECTORY [ADDRESS...]`.
// It says "ready", waits for a line, calls the addresses, and says "done" when it has all.

#include <iostream>
#include <libtorrent/alert_types.hpp>
#include <libtorrent/bencode.hpp>
#include <libtorrent/create_torrent.hpp>
#include <libtorrent/posix_disk_io.hpp>
#include <libtorrent/session.hpp>
#include <libtorrent/session_params.hpp>
#include <libtorrent/torrent_info.hpp>

constexpr int PORT = 6881;
constexpr int PIECE_BYTES = 64 << 10;

static std::shared_ptr<lt::torrent_info> describe(std::string const& contents) {
    lt::file_storage files;
    lt::add_files(files, contents);
    lt::create_torrent torrent(files, PIECE_BYTES, lt::create_torrent::v1_only);
    lt::set_piece_hashes(torrent, contents + "/..");
    std::vector<char> encoded;
    lt::bencode(std::back_inserter(encoded), torrent.generate());
    return std::make_shared<lt::torrent_info>(encoded, lt::from_span);
}

template <class Alert>
static void wait_for(lt::session& session) {
    for (std::vector<lt::alert*> alerts;; session.pop_alerts(&alerts)) {
        for (auto alert : alerts) {
            if (lt::alert_cast<Alert>(alert)) return;
        }
        session.wait_for_alert(lt::seconds(60));
    }
}

int main(int count, char** arguments) {
    using settings = lt::settings_pack;
    lt::session_params parameters;
    // No peer exchange: calling every node of a rack costs more than it brings.
    parameters.extensions.clear();
    parameters.disk_io_constructor = lt::posix_disk_io_constructor;
    auto& pack = parameters.settings;
    pack.set_str(settings::listen_interfaces, "eth0:6881,lab0:6881");
    pack.set_int(settings::alert_mask, lt::alert_category::status);
    pack.set_int(settings::out_enc_policy, settings::pe_disabled);
    pack.set_int(settings::unchoke_slots_limit, -1);
    pack.set_int(settings::min_reconnect_time, 1);
    for (auto off : {settings::enable_dht, settings::enable_lsd, settings::enable_upnp, settings::enable_natpmp,
                     settings::enable_outgoing_utp, settings::enable_incoming_utp}) {
        pack.set_bool(off, false);
    }
    lt::session session(std::move(parameters));

    lt::add_torrent_params torrent;
    torrent.ti = describe(arguments[1]);
    torrent.save_path = arguments[2];
    torrent.flags &= ~(lt::torrent_flags::paused | lt::torrent_flags::auto_managed);
    auto handle = session.add_torrent(torrent);
    wait_for<lt::torrent_checked_alert>(session);

    std::cout << "ready" << std::endl;
    std::cin.get();
    for (int index = 3; index < count; index++) {
        handle.connect_peer({lt::make_address(arguments[index]), PORT});
    }
    wait_for<lt::torrent_finished_alert>(session);
    std::cout << "done" << std::endl;
    std::cin.get();
}
