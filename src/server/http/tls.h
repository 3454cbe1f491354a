#pragma once

#include <memory>
#include <string>

namespace boost::asio::ssl {
class context;
}  // namespace boost::asio::ssl

namespace lockstep::server {

/// vLLM's flags. The files are in PEM form.
struct TlsOptions {
  /// Python's ssl.CERT_NONE, CERT_OPTIONAL and CERT_REQUIRED.
  static constexpr int kNoCertificate = 0;
  static constexpr int kOptionalCertificate = 1;
  static constexpr int kRequiredCertificate = 2;

  std::string certfile;  ///< Without it there is no TLS.
  std::string keyfile;   ///< By default the key is in `certfile`.
  std::string ca_certs;  ///< The authorities that sign clients' certificates.
  int cert_reqs = kNoCertificate;
};

using TlsContext = boost::asio::ssl::context;

/// Null if the options ask for no TLS. Throws InvalidArgument, naming the flag and the cause.
std::shared_ptr<TlsContext> make_tls_context(const TlsOptions& options);

}  // namespace lockstep::server
