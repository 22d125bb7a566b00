/*
 * The command `sha256sum --set SETTING IMAGE`, with which a script checks a download.
 *
 * SPDX-License-Identifier: GPL-2.0-or-later
 */

FILE_LICENCE ( GPL2_OR_LATER );

#include <getopt.h>
#include <stdio.h>
#include <ipxe/base16.h>
#include <ipxe/command.h>
#include <ipxe/image.h>
#include <ipxe/parseopt.h>
#include <ipxe/settings.h>
#include <ipxe/sha256.h>
#include <usr/imgmgmt.h>

struct sha256sum_options {
	struct named_setting target;
};

static struct option_descriptor sha256sum_flags[] = {
	OPTION_DESC ( "set", 's', required_argument, struct sha256sum_options, target,
		      parse_autovivified_setting ),
};

static struct command_descriptor sha256sum_syntax =
	COMMAND_DESC ( struct sha256sum_options, sha256sum_flags, 1, 1, "<image>" );

static int sha256sum_run ( int argc, char **argv ) {
	struct sha256sum_options options;
	struct image *image;
	uint8_t state[SHA256_CTX_SIZE];
	uint8_t sum[SHA256_DIGEST_SIZE];
	char text[ 2 * SHA256_DIGEST_SIZE + 1 ];
	int rc;

	if ( ( rc = parse_options ( argc, argv, &sha256sum_syntax, &options ) ) != 0 )
		return rc;
	if ( ( rc = imgacquire ( argv[optind], 0, &image ) ) != 0 )
		return rc;

	digest_init ( &sha256_algorithm, state );
	digest_update ( &sha256_algorithm, state, image->data, image->len );
	digest_final ( &sha256_algorithm, state, sum );
	base16_encode ( sum, sizeof ( sum ), text, sizeof ( text ) );

	if ( ! options.target.settings ) {
		printf ( "%s  %s\n", text, image->name );
		return 0;
	}
	if ( ! options.target.setting.type )
		options.target.setting.type = &setting_type_string;
	return storef_setting ( options.target.settings, &options.target.setting, text );
}

struct command sha256sum_command __command = {
	.name = "sha256sum",
	.exec = sha256sum_run,
};
